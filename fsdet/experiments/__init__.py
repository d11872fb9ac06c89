"""Training runs and sweeps, from a config to stored results."""
