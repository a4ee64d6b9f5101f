"""Each token of a chat knows its message, whatever the template does to the text."""

import pytest

from lensport.text.chat import Chat, ChatTemplate
from lensport.text.spans import message_spans

TURN = "{% for m in messages %}<|{{ m.role }}|>\n@<|end|>\n{% endfor %}"
THINKING = (
    "{% set parts = m.content.split('</think>') %}"
    "{% if loop.last and parts | length > 1 %}[{{ parts[0].split('<think>')[-1].strip() }}]{% endif %}"
    "{{ parts[-1].lstrip() }}"
)
CALLS = (
    "{{ m.reasoning_content }}|{% for c in m.tool_calls %}"
    "call {{ c.function.name }}{{ c.function.arguments | tojson }};{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "é", "b": 2}}}


@pytest.mark.parametrize(
    ("body", "messages", "expected"),
    [
        ("{{ m.content }}", ["user", " user\n", "", "<b>x</b> y"], ["user", " user\n", "", "<b>x</b> y"]),
        ("{{ m.content | trim }}", [" end ", "<|end|>"], ["end", "<|end|>"]),
        (THINKING, ["<think>old</think> a", "<think>\nnew\n</think>\n\nb"], ["a", "newb"]),
        (
            "{% for part in m.content %}{{ part.text }}+{% endfor %}",
            [{"content": [{"type": "text", "text": t} for t in "ab"]}],
            ["ab"],
        ),
        (CALLS, [{"reasoning_content": "why", "tool_calls": [CALL]}], ['whyadd{"a": "é", "b": 2}']),
        ("{{ m.content }}{{ m.content | length }}", ["first", "second"], ["first", "second"]),
    ],
)
def test_spans_hold_a_messages_text_and_none_of_the_templates(body, messages, expected):
    template = ChatTemplate(TURN.replace("@", body), {})
    chat = Chat([{"role": "user", **(each if isinstance(each, dict) else {"content": each})} for each in messages])
    rendered = template.render(chat)
    spans = message_spans(template, chat, rendered)
    owned = [
        {at for span in spans if span.message == index for at in range(span.start, span.end)}
        for index in range(len(messages))
    ]
    assert ["".join(rendered[at] for at in sorted(places)) for places in owned] == expected


def test_the_header_of_a_tools_result_is_the_templates_own():
    source = (
        "{% set last = namespace(name='') %}{% for m in messages %}"
        "{% if m.role == 'tool' %}#{{ last.name }}#{% endif %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% set last.name = call.function.name %}{{ last.name }}{{ call.function.arguments | tojson }}"
        "{% endfor %}|{% endfor %}"
    )
    template = ChatTemplate(source, {})
    chat = Chat([{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "ok"}])
    rendered = template.render(chat)
    end = max(span.end for span in message_spans(template, chat, rendered) if span.message == 0)
    assert rendered[:end] == 'add{"a": "é", "b": 2}' and rendered[end:] == "|#add#ok|"


def test_tokens_name_their_messages_in_a_stream_and_in_tokenize(server, lens):
    chat = [{"role": "user", "content": "user é"}, {"role": "assistant", "content": "Yes", "thoughts": "x"}]
    meta, prompt, *_ = server.analyze(chat=chat, max_new_tokens=0, chat_template_kwargs={"enable_thinking": False})
    spelled = {
        owner: lens._connection.service.bundle.prompter.vocabulary.text_of(
            *(t["id"] for t in prompt["tokens"] if t["message"] == owner)
        )
        for owner in (0, 1, None)
    }
    assert spelled == {0: "user é", 1: "Yes", None: "<s><user></s>\n<assistant>"}
    assert [token.message for token in lens.tokenize(chat=chat)] == [token["message"] for token in prompt["tokens"]]
    assert meta["ignored"] == ["chat_template_kwargs.enable_thinking", "chat[1].thoughts"]
