"""Methods that train a reward model."""
