"""Merge a PEFT adapter into its base, and check the result against peft's own forward pass before the merge."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter.model.source import ADAPTER_WEIGHTS, Source
from lensport_exporter.model.tensors import is_other_part, read_tensors
from lensport_schemas.reports import Check

_PREFIX = "base_model.model."
_WITH_A_ROW_FOR_EACH_TOKEN = ("weight", "base_layer.weight", "token_adapter.base_layer.weight", "lora_B.weight")
_PROBE_LENGTH = 32
# These bound the root mean square error, in standard deviations of a row of logits. A 16-bit merge rounds the sum.
_TOLERANCE_32 = 0.005
_TOLERANCE_16 = 0.1


@dataclass(frozen=True, slots=True)
class Probe:
    """Some token ids `[1, length]`, and the logits that peft's unmerged model gives for them."""

    ids: Tensor
    logits: Tensor


def was_trained_on_wrapper(adapter: Source) -> bool:
    """Say whether the adapter's tensors are named after a multimodal model's layers, not its text model's."""
    with _peft_errors(adapter):
        return any(".language_model." in name for name in read_tensors(adapter))


@torch.no_grad()
def merge_adapter(model: Any, adapter: Source) -> tuple[Any, Probe]:
    """Merge the adapter into `model`, which is changed.

    Returns the merged model, and the logits that it should give.
    """
    import peft

    with _peft_errors(adapter), adapter.hashed_files() as folder:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ValueError("it adds tokens to the prompt, and changes no weight")
        # The base is already chosen, and peft would only warn that its name differs.
        config.base_model_name_or_path = None
        tensors = _in_models_names(model, config, read_tensors(adapter))
        if _resize_vocabulary(model, config, tensors) > 0 and not adapter.has_tokenizer:
            note("Warning: the adapter adds tokens but holds no tokenizer, so no text is ever read as one of them")
        ids = _probe_ids(model)
        adapted = peft.get_peft_model(model, config).eval()
        _require_loaded(adapted, tensors, peft.set_peft_model_state_dict(adapted, tensors))
        probe = Probe(ids, _logits(adapted, ids))
        _untie_adapted(adapted)
        merged = adapted.merge_and_unload()
        if any(layer.weight[:, 0].isnan().any() for layer in _embeddings(merged)):
            raise ValueError("it adds tokens, but does not hold their rows of both the embeddings and the head")
    return merged, probe


@torch.no_grad()
def adapter_parity(merged: Any, probe: Probe, adapter: Source) -> Check:
    """Check that the merged model gives the unmerged one's logits, and raise an error if it does not."""
    errors = (_logits(merged, probe.ids) - probe.logits) / probe.logits.std(-1, keepdim=True)
    error = float(errors.square().mean().sqrt())
    tolerance = _TOLERANCE_16 if any(weight.element_size() == 2 for weight in merged.parameters()) else _TOLERANCE_32
    if not error <= tolerance:
        remedy = "; 16 bits may be too few for it, so try float32" if tolerance == _TOLERANCE_16 else ""
        raise LensportError(
            f"the adapter {adapter.name} gives other logits once it is merged: they differ from peft's by {error:.3g} "
            f"standard deviations, over the tolerance of {tolerance:g}{remedy}"
        )
    measurements = {"rms_logit_error": float(f"{error:.3g}")}
    return Check(name="adapter_parity", status="pass", measurements=measurements, tolerance=tolerance)


@contextmanager
def _peft_errors(adapter: Source) -> Iterator[None]:
    """Show each of peft's warnings, and any failure, in one line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            yield
        except Exception as error:  # peft has no common type for an adapter that it can't use.
            # PyTorch names a tensor of the wrong shape only on the second line.
            cause = str(error).replace(":\n\t", ": ", 1).strip().partition("\n")[0]
            cause = f"{ADAPTER_WEIGHTS} lacks {cause}" if isinstance(error, KeyError) else cause
            raise LensportError(f"the adapter {adapter.name} can't be merged into its base: {cause}") from error
        finally:
            for text in dict.fromkeys(str(warning.message).strip().partition("\n")[0] for warning in caught):
                note(f"Warning from peft: {text}")


def _in_models_names(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename an adapter's tensors, and the whole paths in its config, after this model's layers.

    A multimodal model's text model lies at `model.language_model`. It lay at `language_model.model` before transformers
    4.52, and lies at `model` where it is loaded alone.
    """
    wrapped = hasattr(model.base_model, "language_model")
    text_model = model.base_model.language_model if wrapped else model.base_model
    children = "|".join(name for name, _ in text_model.named_children())
    any_prefix = rf"^(model\.language_model|language_model\.model|model)\.(?=({children})\b)"

    def renamed(path: str) -> str:
        path = re.sub(r"^language_model\.(?=lm_head\b)", "", path)
        return re.sub(any_prefix, "model.language_model." if wrapped else "model.", path)

    for setting in ("target_modules", "modules_to_save", "rank_pattern", "alpha_pattern"):
        paths = getattr(config, setting, None)
        if isinstance(paths, dict):
            setattr(config, setting, {renamed(path): value for path, value in paths.items()})
        elif isinstance(paths, list | set):
            setattr(config, setting, type(paths)(map(renamed, paths)))
    return {_PREFIX + renamed(name.removeprefix(_PREFIX)): tensor for name, tensor in tensors.items()}


def _embeddings(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _resize_vocabulary(model: Any, config: Any, tensors: dict[str, Tensor]) -> int:
    """Give the base as many rows as the adapter was trained with, and return how many that adds.

    New rows are NaN until the adapter fills them. peft would leave them random.
    """
    before = len(model.get_input_embeddings().weight)
    layers = [name for name, module in model.named_modules() if module in _embeddings(model)]
    names = (f"{_PREFIX}{layer}.{name}" for layer in layers for name in _WITH_A_ROW_FOR_EACH_TOKEN)
    saved = [len(tensors[name]) for name in names if name in tensors]
    trained = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    ids = [i for group in (trained.values() if isinstance(trained, dict) else [trained]) for i in group]
    rows = max(saved, default=max(before, max(ids, default=0) + 1))
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in _embeddings(model):
            layer.weight[before:] = torch.nan
    return rows - before


def _require_loaded(adapted: Any, tensors: dict[str, Tensor], report: Any) -> None:
    """Refuse tensors that fit no layer, and layers that got no tensor. peft would silently accept both."""
    state = adapted.state_dict()
    absent = set(report.missing_keys)
    # Tied layers share their adapter's tensors, which are saved once.
    loaded = {tensor.data_ptr() for name, tensor in state.items() if name not in absent}
    missing = [name for name in sorted(absent) if ".default" in name and state[name].data_ptr() not in loaded]
    unexpected = [name for name in report.unexpected_keys if not _is_second_copy(name, tensors)]
    if strays := [name for name in (*unexpected, *missing) if not is_other_part(name)]:
        raise ValueError(f"{ADAPTER_WEIGHTS} and the base's layers differ in {len(strays)} tensors: {strays[0]}")
    for name in sorted(tensors.keys() & state.keys()):
        if not torch.equal(state[name], tensors[name].to(state[name].dtype)):
            raise ValueError(f"its tensor {name} is NaN, or differs from another that the base ties it to")


def _is_second_copy(name: str, tensors: dict[str, Tensor]) -> bool:
    """Say whether a tensor only repeats another. peft saves resized, fully trained embeddings under two names."""
    first = name.replace(".modules_to_save.", ".")
    return first != name and first in tensors and name in tensors and torch.equal(tensors[first], tensors[name])


def _untie_adapted(adapted: Any) -> None:
    """Give each adapted layer its own copy of a tied matrix, since a merge writes into the matrix."""
    owners = Counter(weight.data_ptr() for module in adapted.modules() for weight in module.parameters(recurse=False))
    for layer in (module.base_layer for module in adapted.modules() if "base_layer" in module._modules):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if owners[weight.data_ptr()] > 1:
                setattr(layer, name, nn.Parameter(weight.clone(), requires_grad=False))
                adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False


def _probe_ids(model: Any) -> Tensor:
    rows = len(model.get_input_embeddings().weight)
    return torch.randint(rows, (1, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0))


def _logits(model: Any, ids: Tensor) -> Tensor:
    with _widened_while_running(model):
        logits: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0].float()


@contextmanager
def _widened_while_running(model: nn.Module) -> Iterator[None]:
    """Let a float32 model with 16-bit matrices run, by widening each layer for as long as it takes.

    `Widened` weights would not do here, since peft changes some weights in place as it runs.
    """
    held: list[list[tuple[nn.Parameter, Tensor]]] = []

    def widen(layer: nn.Module, _args: Any) -> None:
        held.append([(weight, weight.data) for weight in layer.parameters() if weight.element_size() == 2])
        for weight, narrow in held[-1]:
            weight.data = narrow.float()

    def restore(*_: Any) -> None:
        for weight, narrow in held.pop():
            weight.data = narrow

    with ExitStack() as hooks:
        for layer in model.modules():
            own = any(weight.element_size() == 2 for weight in layer.parameters(recurse=False))
            if own or "base_layer" in layer._modules:
                hooks.enter_context(layer.register_forward_pre_hook(widen))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield
