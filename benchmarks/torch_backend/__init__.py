"""The PyTorch backend, beside Gloo."""
