"""Runs a bundle under ONNX Runtime: jobs in, readouts out."""
