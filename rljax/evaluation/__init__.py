"""Held-out scores, pair accuracy, first errors and search."""
