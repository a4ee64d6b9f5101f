"""Chat templates with a tokenizer and no model."""

from lensport.text.prompts import Prompter
from lensport_schemas.manifest import TextRules
from tests.support import tiny

_RULES = TextRules(added_bos_id=None, eos_ids=[1], embedding_rows=400, template_tokens={})


def prompter_of(template):
    return Prompter(tiny.byte_level_tokenizer(60).to_str(), {"default": template}, _RULES)


def text_of(prompter, chat):
    return prompter.vocabulary.text_of(*prompter.encode_chat(chat, 10_000).token_ids)
