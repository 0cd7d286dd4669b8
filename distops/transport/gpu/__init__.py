"""GPU arrays, over NCCL or through host memory."""
