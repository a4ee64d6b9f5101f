"""Send activations as one safetensors file, with the `meta` message as its metadata entry `lensport`."""

import io
import json
from pathlib import Path

import msgspec

from lensport.bundle.tensors import TensorFile, write_tensors
from lensport.service.vectors import Vectors
from lensport_schemas.messages import Meta

_NAMES = ("token_ids", "positions", "residuals", "projections")


def encode_vectors(vectors: Vectors) -> bytes:
    """Write the body of the activations route's answer."""
    file = io.BytesIO()
    arrays = {name: getattr(vectors, name) for name in _NAMES}
    write_tensors(file, arrays, json.dumps(msgspec.to_builtins(vectors.meta)))
    return file.getvalue()


def decode_vectors(data: bytes) -> Vectors:
    """Read such a body back."""
    file = TensorFile(Path(), bytearray(data))
    meta = msgspec.convert(json.loads(file.metadata["lensport"]), Meta)
    return Vectors(meta, *(file[name] for name in _NAMES))
