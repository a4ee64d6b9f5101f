"""Activations as one safetensors file, with the `meta` message as its metadata entry `lensport`."""

import io
import json
from pathlib import Path

import msgspec

from lensport.bundle.tensors import TensorFile, write_tensors
from lensport.service.vectors import Vectors
from lensport_schemas.messages import Meta

_NAMES = ("token_ids", "positions", "residuals", "projections")


def encode_vectors(vectors: Vectors) -> bytes:
    file = io.BytesIO()
    write_tensors(
        file, {name: getattr(vectors, name) for name in _NAMES}, json.dumps(msgspec.to_builtins(vectors.meta))
    )
    return file.getvalue()


def decode_vectors(data: bytes) -> Vectors:
    file = TensorFile(Path(), bytearray(data))
    return Vectors(msgspec.convert(json.loads(file.metadata["lensport"]), Meta), *(file[name] for name in _NAMES))
