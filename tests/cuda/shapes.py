"""Bundles with the shapes of real models, whose weights are sparse files of zeros.

A thin model with the real one's depth and heads is exported. Its other sizes are numbers that stand for nothing else in
a graph, so each can then be replaced by the real size wherever it occurs.
"""

import json
import math
import shutil
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from lensport.bundle import fingerprints, layout
from tests.support import tiny
from tests.support.commands import lensport
from tests.support.environments import ROOT

THIN_WIDTH, THIN_HIDDEN, THIN_EXPERTS, THIN_TOKENS = 192, 320, 13, 718
# Constants below this are axes and offsets, and never sizes.
SMALLEST_SIZE = 13


@dataclass(frozen=True)
class Shape:
    family: str
    blocks: int
    width: int
    hidden: int
    heads: tuple[int, int, int]
    tokens: int
    settings: dict = field(default_factory=dict)
    experts: int = 0

    @property
    def real_sizes(self):
        """By the thin model's. A width also occurs doubled, packed two to a byte, and as its number of blocks."""
        sizes = {THIN_EXPERTS: self.experts or THIN_EXPERTS, THIN_TOKENS: self.tokens, 2 * THIN_HIDDEN: 2 * self.hidden}
        for thin, real in ((THIN_WIDTH, self.width), (THIN_HIDDEN, self.hidden)):
            sizes |= {thin // part: real // part for part in (1, 2, 32)}
        return sizes | {THIN_TOKENS + -THIN_TOKENS % 128: self.tokens + -self.tokens % 128}


GPT_OSS = {"num_experts_per_tok": 4, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12}
UNTIED = {"tie_word_embeddings": False}
SHAPES = {
    "Qwen3-4B": Shape("qwen3", 36, 2560, 9728, (32, 8, 128), 151669),
    "Qwen3-8B": Shape("qwen3", 36, 4096, 12288, (32, 8, 128), 151669, UNTIED),
    "gpt-oss-20b": Shape("gpt_oss", 24, 2880, 2880, (64, 8, 64), 200019, GPT_OSS, experts=32),
}


def write_bundle(folder, name, *options):
    """In bfloat16. `options` are further ones of `lensport export`."""
    shape, scratch = SHAPES[name], folder.with_name(f"{folder.name}-thin")
    _export_thin(scratch, shape, options)
    shutil.move(scratch / "bundle", folder)
    shutil.rmtree(scratch)
    sizes, extents = shape.real_sizes, {}
    for path in folder.glob("*.safetensors"):
        extents |= _grow_tensors(path, sizes)
    for path in folder.glob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        _grow_graph(model.graph, sizes, extents)
        path.write_bytes(model.SerializeToString())
    _grow_manifest(folder, shape)


def _export_thin(folder, shape, options):
    """With no fit, no screen and no validation, since no value is ever computed."""
    settings = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), shape.heads, strict=True))
    settings |= {"hidden_size": THIN_WIDTH, "intermediate_size": THIN_HIDDEN, "num_hidden_layers": shape.blocks}
    settings |= {"max_position_embeddings": 32768} | ({"num_local_experts": THIN_EXPERTS} if shape.experts else {})
    model = tiny.save_model(folder / "model", shape.family, pairs=THIN_TOKENS - 258, **settings | shape.settings)
    blocks = list(range(shape.blocks - 1))
    lens = {"J": {block: torch.eye(THIN_WIDTH) for block in blocks}, "source_layers": blocks, "d_model": THIN_WIDTH}
    torch.save(lens | {"n_prompts": 1}, folder / "lens.pt")
    skipped = {"Validator": mock.MagicMock(), "write_screen": mock.DEFAULT, "model_card": lambda *_: ""}
    skipped |= {
        "write_attribution": lambda *_: None,
        "checked_attribution": lambda bundle, report, *_: (bundle.manifest, report),
    }
    with mock.patch.multiple("lensport_exporter.assembly", **skipped):
        lensport(
            "export", model, "--lens", folder / "lens.pt", "--dtype", "bfloat16", *options, "--out", folder / "bundle"
        )
    shutil.copytree(ROOT / "tests/fixtures/bundle-format-2/fixtures", folder / "bundle/fixtures")


def _grow_tensors(path, sizes):
    """Gives each tensor's new offset in the file, and the bytes of one of its entries."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    end, entry_bytes = 0, {}
    for name, entry in header.items():
        entry_bytes[name] = (entry["data_offsets"][1] - entry["data_offsets"][0]) // math.prod(entry["shape"])
        entry["shape"] = [sizes.get(size, size) for size in entry["shape"]]
        entry["data_offsets"] = [end, end := end + entry_bytes[name] * math.prod(entry["shape"])]
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return {name: (8 + len(text) + entry["data_offsets"][0], entry_bytes[name]) for name, entry in header.items()}


def _grow_graph(graph, sizes, extents):
    for tensor in graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.dims[:] = [sizes.get(size, size) for size in tensor.dims]
            offset, entry_bytes = extents[tensor.name.removesuffix(".unpadded")]
            place = {"offset": offset, "length": entry_bytes * math.prod(tensor.dims)}
            for entry in tensor.external_data:
                entry.value = str(place.get(entry.key, entry.value))
        else:
            tensor.CopyFrom(numpy_helper.from_array(_grown(numpy_helper.to_array(tensor), sizes), tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in (axis for axis in value.type.tensor_type.shape.dim if axis.dim_value >= SMALLEST_SIZE):
            axis.dim_value = sizes.get(axis.dim_value, axis.dim_value)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == onnx.AttributeProto.GRAPH:
            _grow_graph(attribute.g, sizes, extents)
        elif attribute.name in ("K", "N"):
            attribute.i = sizes.get(attribute.i, attribute.i)


def _grown(array, sizes):
    """A short constant may hold sizes, and a long one has them as its shape."""
    if array.size < 8 and array.dtype in (np.int64, np.float32):
        values = [sizes.get(value, value) if value >= SMALLEST_SIZE else value for value in array.ravel().tolist()]
        return np.array(values, array.dtype).reshape(array.shape)
    return np.resize(array, [sizes.get(size, size) for size in array.shape])


def _grow_manifest(folder, shape):
    manifest = json.loads((folder / layout.MANIFEST).read_text())
    manifest["target_site"]["width"], manifest["lensport"]["text"]["embedding_rows"] = shape.width, shape.tokens
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    (folder / layout.DIGEST).write_bytes(layout.digest_line(fingerprints.of_file(folder / layout.MANIFEST)))
