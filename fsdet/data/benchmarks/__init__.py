"""The directory layouts and shot files of the published benchmarks."""
