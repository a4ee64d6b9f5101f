"""Turn prompts and chats into the token ids that the model reads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lensport.errors import InvalidRequest, brief
from lensport.text.adaptation import adapted
from lensport.text.chat import Chat, ChatTemplate
from lensport.text.spans import Span, message_spans
from lensport.text.vocabulary import Vocabulary
from lensport_schemas.manifest import TextRules

# Cutting a text changes only the tokens near the cut, and this many tokens more than cover those.
_MARGIN = 256
# This is usual for English, and is only a first guess.
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Encoded:
    """An input as token ids. The other fields are filled only for a chat.

    `messages` has the index of each token's message, or None for the template's own text. `ignored` has the paths of
    what the template left out. `turn_end` is the number of tokens up to the end of the last closed turn.
    """

    token_ids: list[int]
    messages: list[int | None] | None = None
    ignored: list[str] = field(default_factory=list)
    turn_end: int | None = None


class Prompter:
    """A model's tokenizer together with its chat templates.

    Its methods take a `limit` on tokens. A text that is far over the limit is encoded only far enough to pass it, so
    that refusing a huge input is quick. The caller must check the length of the result.
    """

    def __init__(self, tokenizer_json: str, templates: Mapping[str, str], rules: TextRules) -> None:
        self.vocabulary = Vocabulary(tokenizer_json, rules.embedding_rows)
        self.templates = {kind: ChatTemplate(source, rules.template_tokens) for kind, source in templates.items()}
        self.rules = rules

    def prompt_ids(self, text: str, limit: int | None = None) -> list[int]:
        """Encode a plain prompt, with the tokenizer's special tokens and the bundle's BOS."""
        ids = self._encode(text, limit, special_tokens=True)
        bos = self.rules.added_bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def chat_ids(self, chat: Chat, limit: int | None = None) -> list[int]:
        """Render a chat and encode it."""
        template = self._template_for(chat)
        return self.text_ids(_render(template, adapted(template, chat)), limit)

    def encode_chat(self, chat: Chat, limit: int) -> Encoded:
        """Render a chat and encode it, and also work out which message each token belongs to."""
        template = self._template_for(chat)
        chat = adapted(template, chat)
        rendered = _render(template, chat)
        token_ids = self.text_ids(rendered, limit)
        if len(token_ids) > limit:
            return Encoded(token_ids)
        # Each character gets its message's index, or -1. A token belongs to the last message that it overlaps.
        owners = np.full(len(rendered) + 1, -1)
        spans = message_spans(template, chat, rendered)
        for span in spans:
            owners[span.start : span.end] = span.message
        offsets = self.vocabulary.offsets(rendered)
        closed = template.closed_length(chat, rendered)
        found = [int(owners[start : max(end, start + 1)].max()) for start, end in offsets]
        messages = [None if owner < 0 else owner for owner in found]
        ignored = [*_dropped(chat, spans, rendered), *template.unread(chat, rendered)]
        return Encoded(token_ids, messages, ignored, turn_end=sum(end <= closed for _, end in offsets))

    def text_ids(self, text: str, limit: int | None = None) -> list[int]:
        """Encode a text with no special tokens added."""
        return self._encode(text, limit, special_tokens=False)

    def _template_for(self, chat: Chat) -> ChatTemplate:
        """Choose the template for a chat, and refuse a chat that can't be rendered faithfully."""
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
        return template

    def _encode(self, text: str, limit: int | None, *, special_tokens: bool) -> list[int]:
        """Encode a text. With a `limit`, try longer and longer starts of it, and stop at one that is over the limit."""
        if limit is not None:
            enough = limit + _MARGIN
            length = _CHARACTERS_A_TOKEN * enough
            while length < len(text):
                ids = self.vocabulary.encode(text[:length], special_tokens=special_tokens)
                if len(ids) > enough:
                    return ids
                # Try again with as much text as should be enough at this rate, and a tenth more.
                length = max(2 * length, round(1.1 * length * enough / max(1, len(ids))))
        return self.vocabulary.encode(text, special_tokens=special_tokens)


def _dropped(chat: Chat, spans: list[Span], rendered: str) -> list[str]:
    """List the paths of texts that the template left out, as many templates do for a role that they don't know."""
    shown = {span.message for span in spans}
    texts = [(index, each.get("content")) for index, each in enumerate(chat.messages) if index not in shown]
    return [f"chat[{index}].content" for index, text in texts if isinstance(text, str) and text.strip() not in rendered]


def _render(template: ChatTemplate, chat: Chat) -> str:
    """Render a chat. If the template refuses it, the error names the message that it refused."""
    try:
        return template.render(chat)
    except InvalidRequest as error:
        index = template.first_refused(chat, error)
        if index is None:
            raise
        raise InvalidRequest(f"{error}, at chat[{index}], of the role {brief(chat.messages[index]['role'])}") from error
