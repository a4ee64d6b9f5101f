"""Prompts and chats as the token ids that the model reads."""

import json
from collections.abc import Mapping

from lensport.errors import InvalidRequest
from lensport.text.chat import Chat, ChatTemplate
from lensport.text.vocabulary import Vocabulary
from lensport_schemas.manifest import TextRules


class Prompter:
    """With a `limit`, text of far more tokens than that is encoded only far enough to pass it."""

    def __init__(self, tokenizer_json: str, templates: Mapping[str, str], rules: TextRules) -> None:
        self.vocabulary = Vocabulary(tokenizer_json, rules.embedding_rows)
        self.templates = {kind: ChatTemplate(source, rules.template_tokens) for kind, source in templates.items()}
        self.rules = rules

    def prompt_ids(self, text: str, limit: int | None = None) -> list[int]:
        ids = self._encode(text, limit, special_tokens=True)
        bos = self.rules.added_bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def chat_ids(self, chat: Chat, limit: int | None = None) -> list[int]:
        template = self.templates.get(
            "tool_use" if chat.tools is not None and "tool_use" in self.templates else "default"
        )
        if template is None:
            raise InvalidRequest("this model has no chat template; send `prompt` instead of `chat`")
        if not chat.messages:
            raise InvalidRequest("`chat` has no messages")
        if self.rules.escapes_control_tokens:
            given = json.dumps([chat.messages, chat.tools, chat.variables], ensure_ascii=False)
            if found := self.vocabulary.added_token_in(given):
                cause = f"this model's tokenizer escapes {found} inside a message, which lensport does not do"
                raise InvalidRequest(f"{cause}; send input_token_ids")
        return self.text_ids(template.render(chat), limit)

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
