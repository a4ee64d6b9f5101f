"""Change a saved model as other tools do, and load it as the exporter does."""

import json

import torch
from safetensors.torch import load_file, save_file

from lensport_exporter.model.loaded import load_pinned
from lensport_exporter.model.source import pin

IDS = torch.arange(40, 64)[None]


def load(folder, **options):
    return load_pinned(pin(str(folder), None), add_bos=False, **options)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(path, changes):
    """A tensor that is given as None is removed."""
    tensors = load_file(path) | changes
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}, path)


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model.eval()(input_ids=ids).logits[0]
