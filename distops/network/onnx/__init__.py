"""Reading ONNX models. Only `Network.from_onnx` imports this, as it needs the onnx package."""
