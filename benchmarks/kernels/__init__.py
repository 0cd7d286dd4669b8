"""The local kernels and layers, beside NumPy and PyTorch."""
