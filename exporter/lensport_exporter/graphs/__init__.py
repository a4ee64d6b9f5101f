"""Write the ONNX graphs of a bundle. docs/graphs.md describes their public inputs and outputs.

The decoders come from a trace of the model, by `trace.py`, `lowering.py` and `decoder.py`. The readouts are written by
hand, from the pieces in `head.py`.
"""
