"""What training and collection know of a model."""
