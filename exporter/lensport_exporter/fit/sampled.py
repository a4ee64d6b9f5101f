"""Let the model write its own prompts, so that a fit needs no corpus."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from lensport.backend.sampling import sample
from lensport.errors import LensportError
from lensport_exporter.fit.residency import resident
from lensport_exporter.model.tokenizer import Text

# A model of up to this many weights is widened once for all the steps, which takes 2 GB at most.
_MOST_WIDENED = 2**29


@torch.no_grad()
def sample_prompts(
    model: Any, text: Text, length: int, seed: int, indices: range, show: Callable[[int], None]
) -> list[list[int]]:
    """Sample the prompts with these `indices` in one batch, each of `length` tokens.

    They start from the BOS, or else the EOS, and are sampled at temperature 1 with no other special token. Each prompt
    has a random stream of its own, so a longer corpus starts with the shorter one. `show` is called with the length so
    far.
    """
    vocabulary = text.prompter.vocabulary
    eos_ids = text.prompter.rules.eos_ids
    starts = [i for i in (text.reference.bos_token_id, *eos_ids) if i is not None and vocabulary.is_real(i)]
    if not starts:
        raise LensportError("this model has no BOS or EOS token to sample prompts from; pass --corpus")
    allowed = vocabulary.real & ~np.isin(np.arange(vocabulary.rows), vocabulary.special_ids + eos_ids)
    generators = [np.random.default_rng([seed, index]) for index in indices]
    prompts = [starts[:1] for _ in indices]
    cache = None
    small = model.device.type == "cpu" and model.num_parameters() <= _MOST_WIDENED
    with resident(model, model.device) if small else nullcontext():
        for done in range(2, length + 1):
            last = torch.tensor([ids[-1:] for ids in prompts], device=model.device)
            output = model(input_ids=last, cache=cache, use_cache=True)
            cache = output.cache
            rows = output.logits[:, -1, : vocabulary.rows].float().cpu().numpy()
            for ids, logits, generator in zip(prompts, rows, generators, strict=True):
                ids.append(sample(np.where(allowed, logits, -np.inf), 1.0, generator))
            show(done)
    return prompts
