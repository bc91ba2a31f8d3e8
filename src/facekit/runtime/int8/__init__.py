"""int8 from any ONNX recogniser, with no torch."""
