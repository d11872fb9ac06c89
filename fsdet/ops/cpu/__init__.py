"""CPU equivalents of the standard operators. `detectors.kernels` swaps them into a model."""
