"""An ONNX file as a torch module that can be trained, cut and written back."""
