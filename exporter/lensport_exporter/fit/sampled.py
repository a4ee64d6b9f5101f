"""Prompts that the model writes itself, so that a fit needs no other download."""

from typing import Any

import numpy as np
import torch

from lensport.backend.sampling import sample
from lensport.errors import LensportError
from lensport_exporter.model.tokenizer import Text


@torch.no_grad()
def sample_prompt(model: Any, text: Text, length: int, seed: int, index: int) -> list[int]:
    """At temperature 1 from the BOS (or else the EOS), with no special token after it.

    Each prompt has a random stream of its own, so a longer corpus starts with the shorter one.
    """
    vocabulary, eos_ids = text.prompter.vocabulary, text.prompter.rules.eos_ids
    starts = [i for i in (text.reference.bos_token_id, *eos_ids) if i is not None and vocabulary.is_real(i)]
    if not starts:
        raise LensportError("this model has no BOS or EOS token to sample prompts from; pass --corpus")
    allowed = vocabulary.real & ~np.isin(np.arange(vocabulary.rows), vocabulary.special_ids + eos_ids)
    generator = np.random.default_rng([seed, index])
    ids, cache = starts[:1], None
    while len(ids) < length:
        output = model(input_ids=torch.tensor([ids[-1:]], device=model.device), cache=cache, use_cache=True)
        cache = output.cache
        logits = output.logits[0, -1, : vocabulary.rows].float().cpu().numpy()
        ids.append(sample(np.where(allowed, logits, -np.inf), 1.0, generator))
    return ids
