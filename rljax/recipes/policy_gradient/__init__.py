"""Online methods that learn from rewards."""
