"""All that knows ONNX Runtime: the device, sessions, decoders, caches and readouts."""
