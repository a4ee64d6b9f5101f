"""Everything that knows ONNX Runtime: devices, sessions, decoders, caches and readouts.

Start with `backend.py`. A provider builds a `Backend` for its device, and the engine runs each step through that
backend's three parts: the decoder turns tokens into residuals, the projector applies J, and the readout finds the top
tokens.
"""
