"""Find out from a model's chat template how it writes reasoning and tool calls.

A template must write earlier answers in the form that the model was trained on. So its tags tell the form, whatever the
model is called, and a fine-tune needs no setting.
"""

from dataclasses import dataclass

from lensport.completions.parsing import harmony
from lensport.completions.parsing.calls import SYNTAXES, CallSyntax, Tools
from lensport.completions.parsing.parser import AnswerParser
from lensport.completions.parsing.tagged import ReasoningTags, TaggedParser
from lensport.text.prompts import Prompter

_REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<|channel>", "<channel|>", label="thought"),
)


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """How a model writes an answer: in gpt-oss's harmony format, or with these tags and calls, if it has any."""

    is_harmony: bool = False
    tags: ReasoningTags | None = None
    calls: CallSyntax | None = None

    @property
    def reasons(self) -> bool:
        return self.is_harmony or self.tags is not None

    def markers(self, has_tools: bool) -> list[str]:
        """The texts that the parser must see, even if they are special tokens."""
        found = list(harmony.MARKERS) if self.is_harmony else []
        if self.tags is not None:
            found += [self.tags.opening, self.tags.closing]
        if self.calls is not None and has_tools:
            found += filter(None, [self.calls.opening, self.calls.closing, *self.calls.inner])
        return found

    def parser(self, opening: str, tools: Tools | None) -> AnswerParser:
        """`opening` is the start of the answer's turn, as the prompt has it. With no tools, nothing is a call."""
        if self.is_harmony:
            return harmony.HarmonyParser(opening, has_tools=bool(tools))
        tags = self.tags
        reasoning = tags is not None and opening.rfind(tags.opening) > opening.rfind(tags.closing)
        return TaggedParser(tags, self.calls if tools else None, tools or [], reasoning=reasoning)


def answer_format(prompter: Prompter) -> AnswerFormat:
    def in_template(text: str) -> bool:
        return any(template.mentions(text) for template in prompter.templates.values())

    def is_known(tags: ReasoningTags) -> bool:
        # Some templates never write reasoning, and only the tokenizer shows that the model does.
        is_token = prompter.vocabulary.added_token_in(tags.closing) == tags.closing
        return is_token or in_template(tags.opening) or in_template(tags.closing)

    if in_template("<|channel|>") and in_template("<|message|>"):
        return AnswerFormat(is_harmony=True)
    return AnswerFormat(
        tags=next(filter(is_known, _REASONING_TAGS), None),
        calls=next((syntax for sign, syntax in SYNTAXES.items() if in_template(sign)), None),
    )
