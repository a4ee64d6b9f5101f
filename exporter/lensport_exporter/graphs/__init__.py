"""The ONNX graphs of a bundle. docs/graphs.md describes their inputs and outputs."""
