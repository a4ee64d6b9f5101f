"""Each family's reasoning and tool calls, however the text is cut into pieces. The answers are model-written."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensport.completions.parsing.formats import answer_format
from lensport.completions.parsing.parser import Content, Reasoning, ToolCall
from lensport.completions.text import TextStream
from tests.support.templates import prompter_of

PROPERTIES = {
    "code": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "where": {"type": "array"},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
# For each family, the part of its template that shows its format.
FORMATS = {
    name: answer_format(prompter_of(template))
    for name, template in {
        "qwen": "<tool_call> </think>",
        "llama": "Environment: ipython",
        "mistral": "[TOOL_CALLS] [THINK]",
        "gemma": "<|tool_call> <channel|>",
        "harmony": "<|channel|> <|message|>",
        "plain": "",
    }.items()
}
F, G = ("f", {"days": 2}), ("g", {})
XML = (
    "<tool_call>\n<function=f>\n<parameter=code>\n  7\n\n</parameter>\n<parameter=note>\n8\n</parameter>\n"
    "<parameter=days>\n7\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n"
    '<parameter=where>\n["a", 1]\n</parameter>\n</function>\n</tool_call>'
)
XML_CALL = ("f", {"code": "  7\n", "note": "8", "days": 7, "metric": True, "where": ["a", 1]})
HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days": 2}'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


def parsed(family, opening, pieces):
    parser = FORMATS[family].parser(opening, TOOLS)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    texts = ["".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Content)]
    return *texts, [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)]


@pytest.mark.parametrize(
    ("family", "opening", "text", "expected"),
    [
        ("qwen", "", "<think>\nA < b\n\nc\n</think>\n\nYes. \n", ("A < b\n\nc", "Yes. \n", [])),
        ("qwen", "assistant\n<think>\n", "Hm\n</think>\n\nYes", ("Hm", "Yes", [])),
        ("qwen", "<think>\n\n</think>\n\n", " Use <think> or </think>", ("", " Use <think> or </think>", [])),
        ("qwen", "", "<think>cut short </thi", ("cut short </thi", "", [])),
        ("qwen", "", '<tool_call>{"name": "f", "arguments": "{\\"days\\": 2}"}</tool_call>\nOk', ("", "\nOk", [F])),
        ("qwen", "", '<tool_call>{"name": "f", "arguments": {"code": "a\nb"}}', ("", "", [("f", {"code": "a\nb"})])),
        ("qwen", "", f"Ok\n\n{XML}\n<tool_call>\n<function=g>\n</function>\n</tool_call>", ("", "Ok", [XML_CALL, G])),
        ("qwen", "", '<tool_call>{"name": "g"}</tool_call>', ("", "", [G])),
        ("llama", "", '{"name": "f", "parameters": {"days": 2}}; {"name": "g", "parameters": {}}', ("", "", [F, G])),
        ("llama", "", 'So<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', ("", "So", [G])),
        ("mistral", "", '[TOOL_CALLS] [{"name": "f", "arguments": {"days": 2}, "id": "x"}]', ("", "", [F])),
        ("mistral", "", '[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"days": 2}[TOOL_CALLS]g[ARGS]{}', ("Hm", "", [F, G])),
        ("mistral", "", "[TOOL_CALLS]g[CALL_ID]a12345678[ARGS]{}", ("", "", [G])),
        (
            "gemma",
            "",
            '<|channel>thought\nHm<channel|><|tool_call>call:f{code:<|"|>a,b:"c"<|"|>,where:[{x:1}]}<tool_call|>',
            ("Hm", "", [("f", {"code": 'a,b:"c"', "where": [{"x": 1}]})]),
        ),
        ("harmony", "<|start|>assistant", f"{ANALYSIS}<|channel|>final<|message|>Yes", ("Hm", "Yes", [])),
        ("harmony", "<|start|>assistant", ANALYSIS + HARMONY_CALL, ("Hm", "", [F])),
        ("harmony", "<|start|>assistant", " to=functions.g<|channel|>commentary json<|message|>{}", ("", "", [G])),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>So", " it is", ("", " it is", [])),
    ],
)
def test_an_answer_is_split_the_same_in_one_piece_and_by_characters(family, opening, text, expected):
    assert parsed(family, opening, [text]) == parsed(family, opening, text) == expected


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", "So\n<tool_call>\n{'name': 'f'}\n</tool_call> "),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"code": "\\ud83d"}}</tool_call>'),
        ("qwen", "<tool_call><function=f><parameter=days>7</function></tool_call>"),
        ("qwen", XML[:60]),
        ("qwen", "<tool_call>" + "[" * 5000),
        ("llama", ' {"name": "Ada", "born": 1815}'),
        ("llama", 'Send {"name": "f", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS][]"),
        ("harmony", "No channels"),
        ("plain", ' <think>a</think><tool_call>{"name": "g"}</tool_call>\n'),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_comes_back_whole_as_text(family, text):
    assert parsed(family, "", [text]) == parsed(family, "", text) == ("", text, [])


VOCABULARY = prompter_of("").vocabulary


@settings(max_examples=150)
@given(st.text("ab 🙂🙃", max_size=12), st.lists(st.text("ab 🙂🙃", min_size=1, max_size=3), max_size=3))
def test_text_is_sent_up_to_the_first_stop_text_that_is_completed(text, stops):
    stream = TextStream(VOCABULARY, [stop.encode() for stop in stops], frozenset())
    sent, seen = [], b""
    for position, token_id in enumerate(VOCABULARY.encode(text, special_tokens=False)):
        sent += stream.add(position, token_id)
        seen += VOCABULARY.bytes_of(token_id)
        if found := [seen.index(stop.encode()) for stop in stops if stop.encode() in seen]:
            seen = seen[: min(found)]
            break
    released, rest = stream.finish()
    assert "".join(token.text for token in sent + released) + rest == seen.decode()
