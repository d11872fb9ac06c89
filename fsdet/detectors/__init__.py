"""The detector families, their model files and the choice of kernels."""
