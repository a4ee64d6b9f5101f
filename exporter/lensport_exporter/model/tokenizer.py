"""Load a model's tokenizer and chat templates, and convert them to the forms that the runtime reads."""

from dataclasses import dataclass
from typing import Any

import jinja2
import transformers

from lensport.bundle import layout
from lensport.errors import first_line
from lensport.text.prompts import Prompter
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.model.source import Source, read_json
from lensport_schemas.manifest import TextRules

# Where a multimodal checkpoint may keep its template, for its processor alone.
_PROCESSOR_TEMPLATE = "chat_template.json"


@dataclass(frozen=True, slots=True)
class Text:
    """A model's tokenizer and templates. `reference` is transformers' own, which `prompter` must agree with."""

    reference: Any
    tokenizer_json: str
    templates: dict[str, str]
    prompter: Prompter


def load_text(source: Source, model: Any, *, add_bos: bool) -> Text:
    """Load the tokenizer, which is an adapter's own if it has one. `add_bos` does nothing if there is no BOS."""
    if source.base is not None and not source.has_tokenizer:
        source = source.base
    try:
        with source.hashed_files() as folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # transformers rebuilds many tokenizers, so its own may differ from the repository's tokenizer.json.
        fast_tokenizer = tokenizer.backend_tokenizer
    except Exception as error:  # As for weights, the failures have no common type.
        raise UnsupportedModel(f"it has no tokenizer that `tokenizers` can run: {first_line(error)}") from error
    if fast_tokenizer.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_ids):
        raise UnsupportedModel("it has no tokenizer files")
    fast_tokenizer.no_truncation()
    fast_tokenizer.no_padding()
    if not tokenizer.chat_template and _PROCESSOR_TEMPLATE in source.files:
        tokenizer.chat_template = read_json(source.folder / _PROCESSOR_TEMPLATE).get("chat_template")
    named = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    templates = {kind: named[kind] for kind in layout.CHAT_TEMPLATES if named.get(kind)}
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    rows = min(len(embedding.weight) for embedding in embeddings if embedding is not None)
    rules = TextRules(
        added_bos_id=tokenizer.bos_token_id if add_bos else None,
        eos_ids=_eos_ids(tokenizer, model),
        embedding_rows=max(i for i in fast_tokenizer.get_vocab().values() if i < rows) + 1,
        template_tokens={k: v for k, v in sorted(tokenizer.special_tokens_map.items()) if isinstance(v, str)},
        escapes_control_tokens=bool(getattr(tokenizer, "sanitize_control_tokens", False)),
    )
    tokenizer_json = fast_tokenizer.to_str()
    try:
        return Text(tokenizer, tokenizer_json, templates, Prompter(tokenizer_json, templates, rules))
    except jinja2.TemplateError as error:
        raise UnsupportedModel(f"its chat template does not compile: {first_line(error)}") from error


def _eos_ids(tokenizer: Any, model: Any) -> list[int]:
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token_id for token_id in ids if token_id is not None})
