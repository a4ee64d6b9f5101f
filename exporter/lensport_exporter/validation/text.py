"""Check the runtime's tokenizer and chat template against transformers'."""

from collections.abc import Callable
from functools import partial

from tokenizers import Tokenizer

from lensport.bundle import layout
from lensport.text.chat import Chat
from lensport.text.prompts import Prompter
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import check
from lensport_schemas.reports import Check

_TEXTS = (
    "Hello, world!",
    "  leading, double  and trailing spaces ",
    "In 2024, 1234567 + 89.5 = 1,234,656.5",
    "x =\n    12,  3 ½ ²",
    "def f(x):\n    return x\t# tab\r\n\n",
    "naïve café, Ελληνικά, 日本語, العربية \U0001f980\u2028",
    "",
)
_CHATS = (
    [("user", "Hi {{ there }}")],
    [("system", "Be brief."), ("user", "What is 2 + 2?")],
    [("user", "One"), ("assistant", "Two"), ("user", " Three\n")],
    [("user", "Name a colour."), ("assistant", "The colour is")],
    [("user", "Name a colour."), ("assistant", "It is ")],
)


def tokenizer_parity(loaded: LoadedModel, prompter: Prompter) -> Check:
    reference, bos = loaded.text.reference, prompter.rules.added_bos_id
    texts, wrong = [*_TEXTS, *(f"a{token}b" for token in prompter.rules.template_tokens.values())], 0
    for text in texts:
        ids = reference(text)["input_ids"]
        wrong += prompter.prompt_ids(text) != ([bos, *ids] if bos is not None and ids[:1] != [bos] else ids)
    return check("tokenizer_parity", 0, {"mismatches": wrong}, texts=len(texts))


def chat_parity(loaded: LoadedModel, prompter: Prompter) -> Check:
    """Compare the tokens of some chats. A chat that the template refuses must be refused on both sides."""
    if "default" not in prompter.templates:
        return Check(name="chat_parity", status="skip", measurements={}, tolerance=None)
    wrong = 0
    for chat in _CHATS:
        prefill = chat[-1][0] == "assistant"
        messages = [{"role": role, "content": content} for role, content in chat]
        theirs = partial(
            loaded.text.reference.apply_chat_template,
            messages,
            add_generation_prompt=not prefill,
            continue_final_message=prefill,
            return_dict=False,
        )
        wrong += _ids_or_none(theirs) != _ids_or_none(partial(prompter.chat_ids, Chat(messages)))
    return check("chat_parity", 0, {"mismatches": wrong}, chats=len(_CHATS))


def tokenizer_limitations(loaded: LoadedModel) -> list[str]:
    path = loaded.source.folder / layout.TOKENIZER
    if not path.is_file():
        return []
    published, reference = Tokenizer.from_file(str(path)), loaded.text.reference
    published.no_padding()
    published.no_truncation()
    if all(published.encode(text).ids == reference(text)["input_ids"] for text in _TEXTS):
        return []
    return ["transformers splits some text unlike the model's own tokenizer.json; the bundle follows transformers."]


def _ids_or_none(encode: Callable[[], list[int]]) -> list[int] | None:
    try:
        return list(encode())
    except Exception:  # A template can refuse a chat in any way.
        return None
