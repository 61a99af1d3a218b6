"""Many copies of a gym environment, stepped together."""
