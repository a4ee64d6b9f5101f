"""The parser for most models, whose answer is reasoning between two tags, and then text with tool calls in it."""

from collections.abc import Callable
from dataclasses import dataclass

from lensport.completions.parsing.calls import CallSyntax, Tools
from lensport.completions.parsing.parser import AnswerParser, Content, Part, Reasoning, Scanner


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    """The tags around reasoning. A `label` may follow the opening one, and is no part of the reasoning."""

    opening: str
    closing: str
    label: str = ""


class TaggedParser(AnswerParser):
    """A state machine. Each state is a method that takes what it can from the scanner, and may name the next state.

    The white space around reasoning, and around calls that end the answer, belongs to the template and is dropped.
    """

    def __init__(self, tags: ReasoningTags | None, calls: CallSyntax | None, tools: Tools, *, reasoning: bool) -> None:
        """`reasoning` says that the prompt has already opened the reasoning."""
        self._tags = tags
        self._calls = calls
        self._tools = tools
        self._scanner = Scanner()
        self._state: Callable[[], None] = self._in_reasoning if reasoning else self._at_start
        self._parts: list[Part] = []
        self._space = ""  # White space that is sent only if more text follows it.
        self._skips_space = reasoning
        self._call_opening = ""
        self._call_text = ""
        self._has_called = False

    def feed(self, text: str) -> list[Part]:
        self._scanner.text += text
        before = None
        while self._state != before:
            before = self._state
            self._state()
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        self._scanner.ended = True
        parts = self.feed("")
        keeps_space = self._space and not self._has_called and self._state != self._in_reasoning
        return [*parts, Content(self._space)] if keeps_space else parts

    @property
    def within_call(self) -> bool:
        return self._state == self._in_call

    def _at_start(self) -> None:
        """Reasoning counts only at the start, so that an answer may speak of its tags."""
        opening = "" if self._tags is None else self._tags.opening + self._tags.label
        text = self._scanner.text.lstrip()
        if opening and text.startswith(opening):
            self._scanner.text = text.removeprefix(opening)
            self._skips_space = True
            self._state = self._in_reasoning
        elif not opening or self._scanner.ended or not opening.startswith(text):
            self._state = self._before_content

    def _in_reasoning(self) -> None:
        assert self._tags is not None
        text, closing = self._scanner.take_until([self._tags.closing])
        self._add(Reasoning, text)
        if closing:
            self._space = ""
            self._skips_space = True
            self._state = self._before_content

    def _before_content(self) -> None:
        text = self._scanner.text.lstrip()
        if self._calls is None or not self._calls.bare:
            self._state = self._in_content
        elif text or self._scanner.ended:
            self._state = self._in_call if text.startswith("{") else self._in_content

    def _in_content(self) -> None:
        text, opening = self._scanner.take_until([] if self._calls is None else [self._calls.opening])
        self._add(Content, text)
        if opening:
            self._call_opening = opening
            self._state = self._in_call

    def _in_call(self) -> None:
        assert self._calls is not None
        text, closing = self._scanner.take_until([self._calls.closing] if self._calls.closing else [])
        self._call_text += text
        if closing is None and not self._scanner.ended:
            return
        try:
            self._parts += self._calls.read(self._call_text, self._tools)
            self._has_called = True
        except (ValueError, RecursionError):
            self._add(Content, self._call_opening + self._call_text + (closing or ""))
        self._call_text = ""
        self._state = self._in_content

    def _add(self, kind: type[Content | Reasoning], text: str) -> None:
        text = (self._space + text).lstrip() if self._skips_space else self._space + text
        holds_space = kind is Reasoning or self._calls is not None
        sent = text.rstrip() if holds_space else text
        self._space = text[len(sent) :]
        if sent:
            self._skips_space = False
            self._parts.append(kind(sent))
