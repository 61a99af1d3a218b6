"""Making batches: sampling, playing episodes, and asking frozen models."""
