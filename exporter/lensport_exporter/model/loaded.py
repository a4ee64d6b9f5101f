"""The model being fitted or exported, with all that is known about it."""

from dataclasses import dataclass

import torch

from lensport.terminal import note
from lensport_exporter.model.source import Source
from lensport_exporter.model.structure import ModelStructure, inspect_model
from lensport_exporter.model.tokenizer import Text, load_text
from lensport_exporter.model.weights import load_model
from lensport_schemas.recipe import FitPrecision, Precision
from lensport_schemas.reports import Check

_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model with its source, its tokenizer and its structure.

    `notes` name the files that were not loaded, and `checks` are those that the loading passed.
    """

    source: Source
    text: Text
    structure: ModelStructure
    notes: list[str]
    checks: list[Check]


def load_pinned(
    source: Source,
    *,
    add_bos: bool,
    device: torch.device = _CPU,
    compute: FitPrecision = "float32",
    stored: Precision = "float32",
) -> LoadedModel:
    """Load a model to run in the dtype `compute`, for a bundle whose dtype is `stored`."""
    model, checks = load_model(source, compute, stored, device)
    notes = [*source.notes, *(source.base.notes if source.base else [])]
    for sentence in notes:
        note(f"Warning: {sentence}")
    text = load_text(source, model, add_bos=add_bos)
    return LoadedModel(source, text, inspect_model(model, text.prompter.rules.embedding_rows), notes, checks)
