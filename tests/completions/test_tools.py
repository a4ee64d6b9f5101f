"""Tools reach the template, and calls and reasoning come back in their own fields, through the official client."""

import json
from unittest import mock

import numpy as np
import openai
import pytest

from lensport.bundle.folder import open_bundle
from lensport.completions.choice import Choice
from lensport.completions.parsing.parser import ToolCall
from lensport.completions.requests import CompletionChecker
from lensport.concepts.file import ConceptEntry
from lensport.engine.request import RequestOutput
from lensport.monitoring.monitor import Monitor
from lensport.text.prompts import Prompter
from lensport_schemas.requests import Concept
from tests.support.bundles import jobs_of
from tests.support.openai_client import HELLO, chat, connected, dictating, gist, streamed_chat

# In the manner of Qwen's, which opens the reasoning unless it is switched off.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<{{ m.role }}>{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- eos_token }}{% endfor %}
{% if add_generation_prompt %}<assistant><think>{{ '</think>' if enable_thinking is false }}{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "say", "parameters": {"type": "object"}, "strict": True}}]
FIRST, SECOND = ("say", '{"it": "🙂"}'), ("say", "{}")
CALLS = "".join(
    f'\n<tool_call>\n{{"name": "{name}", "arguments": {own}}}\n</tool_call>' for name, own in (FIRST, SECOND)
)
SAID = f"\nHm.\n</think>\n\nOk{CALLS}"


@pytest.fixture(scope="module")
def served(bundle):
    """The call's tags are special tokens here, as Mistral's are. They replace the last two merged tokens."""
    opened = open_bundle(bundle)
    tokenizer = json.loads((bundle / "tokenizer.json").read_text())
    model = tokenizer["model"]
    first = len(model["vocab"]) - 2
    model |= {"vocab": {text: id for text, id in model["vocab"].items() if id < first}, "merges": model["merges"][:-2]}
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": first + place, "content": text}
        for place, text in enumerate(["<tool_call>", "</tool_call>"])
    ]
    vars(opened)["prompter"] = Prompter(json.dumps(tokenizer), {"default": TEMPLATE}, opened.prompter.rules)
    with (
        mock.patch("lensport.server.app.open_bundle", return_value=opened),
        connected(bundle) as running,
    ):
        yield running


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        (SAID, {"tools": TOOLS}, ("Hm.", "Ok", [FIRST, SECOND], "tool_calls")),
        (SAID, {"tools": TOOLS, "parallel_tool_calls": False}, ("Hm.", "Ok", [FIRST], "tool_calls")),
        (CALLS, {"tools": TOOLS, "reasoning_effort": "none"}, (None, None, [FIRST, SECOND], "tool_calls")),
        ("a</think>b<tool_call>c", {"tools": TOOLS, "tool_choice": "none"}, ("a", "bc", [], "stop")),
        ("a</think>b<tool_call>{", {"tools": TOOLS}, ("a", "b<tool_call>{", [], "stop")),
        ("Hm", {}, ("Hm", "", [], "stop")),
        ("Hm", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, (None, "Hm", [], "stop")),
    ],
)
def test_reasoning_and_calls_come_in_their_own_fields_streamed_or_not(served, said, fields, expected):
    _, app, client = served
    with dictating(app, said):
        whole, (_, joined) = chat(client, **fields), streamed_chat(client, **fields)
    assert gist(whole.choices[0]) == gist(joined.choices[0]) == expected


def test_an_answer_with_calls_can_be_sent_back_as_it_came(served):
    _, app, client = served
    with dictating(app, "</think>" + CALLS):
        answer = chat(client, tools=TOOLS)
    message = answer.choices[0].message
    assert answer.lensport["ignored"] == ["model", "tools[0].function.strict"]
    assert len({call.id for call in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "said"}
    engine = app.service.engine
    with mock.patch.object(engine, "start", wraps=engine.start) as start:
        chat(client, [*HELLO, message.model_dump(), result], tools=TOOLS, max_tokens=1)
    prompt = app.service.bundle.prompter.vocabulary.text_of(*start.call_args.args[0].request.token_ids)
    calls = "".join(f'<tool_call>{{"arguments": {own}, "name": "say"}}</tool_call>' for _, own in (FIRST, SECOND))
    assert prompt == f"say;<user>Hello</s><assistant>{calls}</s><tool>said</s><assistant><think>"
    assert not jobs_of(app)


def test_a_call_in_which_the_monitor_stops_the_model_is_withheld(served):
    """The flagged token is the second call's closing tag, so that call's JSON is whole."""
    service = served[1].service
    plan = CompletionChecker(service, max_choices=1, max_logprobs=0).chat({"messages": HELLO, "tools": TOOLS})
    token_ids = plan.prompts[0].request.token_ids + service.bundle.prompter.text_ids(SAID)
    entry = ConceptEntry(Concept("any", terms=["a"], sites=["block.000.post"]), threshold=1, action="stop")
    choice = Choice(plan, 0, service.bundle.prompter, Monitor(service, [entry], lens=0, keep=0, prefix_cache=False))
    scores = np.zeros((len(token_ids), 1, 1), np.float32)
    scores[-1] = 2
    delta = choice.read(RequestOutput(0, token_ids, np.arange(len(token_ids)), scores=scores))
    assert [part for part in delta.parts if isinstance(part, ToolCall)] == [ToolCall(*FIRST)]
    assert (delta.parts[-1], delta.finish_reason) == (ToolCall(*FIRST), "content_filter")


def test_a_message_that_the_template_would_drop_is_refused(served):
    with pytest.raises(openai.BadRequestError, match=r"leaves out messages\[0\], of the role 'critic'"):
        chat(served[2], [{"role": "critic", "content": "Bad"}, *HELLO])
