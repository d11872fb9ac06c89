"""A grid of base sets × novel sets × methods, from one config file to a report."""
