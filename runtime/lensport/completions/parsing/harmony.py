"""The parser for gpt-oss, whose answer is a series of messages in OpenAI's harmony format.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>TEXT<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
"""

import re

from lensport.completions.parsing.parser import AnswerParser, Content, Part, Reasoning, Scanner, tool_call

_BODY = "<|message|>"
_ENDINGS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", _BODY, *_ENDINGS)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonyParser(AnswerParser):
    """Reads a header, then its body, and so on. `opening` is the start of the turn, as the prompt has it."""

    def __init__(self, opening: str, *, has_tools: bool) -> None:
        self._has_tools = has_tools
        self._scanner = Scanner()
        header, marker, _ = opening.rpartition("<|start|>")[2].partition(_BODY)
        self._in_body = bool(marker)
        self._header = header if self._in_body else ""
        self._arguments = ""
        self._has_messages = self._in_body

    def feed(self, text: str) -> list[Part]:
        self._scanner.text += text
        parts: list[Part] = []
        while True:
            taken, marker = self._scanner.take_until(_ENDINGS if self._in_body else [_BODY])
            if self._in_body:
                parts += self._from_body(taken, ends=marker is not None or self._scanner.ended)
            else:
                self._header += taken
            if marker is None:
                return parts
            if self._in_body:
                self._header = ""
            self._in_body = not self._in_body
            self._has_messages = True

    def finish(self) -> list[Part]:
        self._scanner.ended = True
        parts = self.feed("")
        # A model that has ignored the format has still said something.
        is_plain = self._header and not self._has_messages and "<|channel|>" not in self._header
        return [Content(self._header)] if is_plain else parts

    @property
    def within_call(self) -> bool:
        return bool(self._arguments)

    def _from_body(self, text: str, *, ends: bool) -> list[Part]:
        recipient = _RECIPIENT.search(self._header) if self._has_tools else None
        if recipient is None:
            kind = Reasoning if "<|channel|>analysis" in self._header else Content
            return [kind(text)] if text else []
        self._arguments += text
        if not ends:
            return []
        arguments, self._arguments = self._arguments, ""
        try:
            return [tool_call(recipient[1], arguments)]
        except (ValueError, RecursionError):
            return [Content(arguments)] if arguments else []
