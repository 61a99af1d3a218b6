"""Methods for denoisers, and the config of an experiment that trains one. See docs/denoisers.md."""
