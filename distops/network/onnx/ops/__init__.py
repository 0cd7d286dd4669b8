"""The ops that ONNX needs and TensorRT has no layer for."""
