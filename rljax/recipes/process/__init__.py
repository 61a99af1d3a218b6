"""Methods that score, or learn from, the steps of a solution."""
