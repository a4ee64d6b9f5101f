"""The model being fitted or exported, with all that is known about it."""

from dataclasses import dataclass

import torch

from lensport_exporter.model.source import Source, load_model
from lensport_exporter.model.structure import ModelStructure, inspect_model
from lensport_exporter.model.tokenizer import Text, load_text


@dataclass(frozen=True, slots=True)
class LoadedModel:
    source: Source
    text: Text
    structure: ModelStructure


def load_pinned(
    source: Source, *, add_bos: bool, device: torch.device | None = None, dtype: str = "float32"
) -> LoadedModel:
    model = load_model(source, getattr(torch, dtype)).to(device)
    text = load_text(source, model, add_bos=add_bos)
    return LoadedModel(source, text, inspect_model(model, text.prompter.rules.embedding_rows))
