"""Search over the steps of solutions."""
