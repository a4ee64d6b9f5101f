"""One module for each kind of layer: how it is recognised, and what it becomes in ONNX."""
