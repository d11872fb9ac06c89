"""The schema of a run, and loading it from YAML and overrides."""
