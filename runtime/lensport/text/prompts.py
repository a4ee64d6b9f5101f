"""Prompts and chats as the token ids that the model reads."""

from collections.abc import Sequence

from lensport.errors import InvalidRequest
from lensport.text.chat import ChatTemplate
from lensport.text.vocabulary import Vocabulary
from lensport_schemas.manifest import TextRules
from lensport_schemas.requests import ChatMessage


class Prompter:
    """With a `limit`, text of far more tokens than that is encoded only far enough to pass it."""

    def __init__(self, tokenizer_json: str, chat_template: str | None, rules: TextRules) -> None:
        self.vocabulary = Vocabulary(tokenizer_json, rules.embedding_rows)
        self.template = ChatTemplate(chat_template, rules.template_tokens) if chat_template else None
        self.rules = rules

    def prompt_ids(self, text: str, limit: int | None = None) -> list[int]:
        ids = self._encode(text, limit, special_tokens=True)
        bos = self.rules.added_bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def chat_ids(self, messages: Sequence[ChatMessage], limit: int | None = None) -> list[int]:
        if self.template is None:
            raise InvalidRequest("this model has no chat template; send `prompt` instead of `chat`")
        if not messages:
            raise InvalidRequest("`chat` has no messages")
        return self.text_ids(self.template.prompt(messages), limit)

    def text_ids(self, text: str, limit: int | None = None) -> list[int]:
        """With no special tokens added."""
        return self._encode(text, limit, special_tokens=False)

    def _encode(self, text: str, limit: int | None, *, special_tokens: bool) -> list[int]:
        if limit is not None:
            # Cutting text changes only the tokens near the cut, which the margin covers.
            enough = limit + 256
            length = 4 * enough
            while length < len(text):
                ids = self.vocabulary.encode(text[:length], special_tokens=special_tokens)
                if len(ids) > enough:
                    return ids
                length *= 4
        return self.vocabulary.encode(text, special_tokens=special_tokens)
