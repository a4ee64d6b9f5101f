"""Each template gets text parts and tool calls in the shape that it reads, and its errors name a message."""

import pytest

from lensport import LensportError
from lensport.text.chat import Chat
from tests.support.templates import prompter_of, text_of

PARTS = [{"type": "text", "text": "Two and "}, {"type": "text", "text": "two?"}]
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"room": "hall"}}}


def rendered(body, *messages):
    return text_of(prompter_of("{% for m in messages %}" + body + "{% endfor %}"), Chat(messages).closed())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}", "Two and two?"),
        ("{% if m.content is string %}{{ m.content }}{% endif %}.", "Two and two?."),
        ("{{ m.content + '.' }}", "Two and two?."),
        ("{{ m.content | tojson }}", '"Two and two?"'),
        ("{{ m.content if m.content is string else m.content[0].text }}", "Two and two?"),
        ("{% for part in m.content %}<{{ part.text }}>{% endfor %}", "<Two and ><two?>"),
    ],
)
def test_text_parts_are_their_text_unless_the_template_reads_parts(body, expected):
    assert rendered(body, {"role": "user", "content": PARTS}) == expected


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("{{ given | tojson }}", '{"room": "hall"}'),
        ("{% for key, value in given | items %}{{ key }}={{ value }}{% endfor %}", "room=hall"),
        ("{{ '(' + given + ')' }}", '({"room": "hall"})'),
        ("{{ given }}", '{"room": "hall"}'),
    ],
)
def test_arguments_are_an_object_unless_the_template_wants_text(use, expected):
    body = "{% for call in m.tool_calls %}{% set given = call.function.arguments %}" + use + "{% endfor %}"
    assert rendered(body, {"role": "assistant", "tool_calls": [CALL]}) == expected


def test_a_templates_error_names_the_message_that_caused_it():
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user", "tool", "user", "tool")]
    with pytest.raises(LensportError, match=r"no tools, at chat\[3\], of the role 'tool'$"):
        rendered("{{ raise_exception('no tools') if m.role == 'tool' else m.content }}", *chat)
    with pytest.raises(LensportError, match=r"broken$"):
        rendered("{{ raise_exception('broken') }}", *chat)


def test_a_message_that_the_template_passes_over_is_named():
    prompter = prompter_of("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    chat = [{"role": "human", "content": "Lost"}, {"role": "user", "content": "Kept"}, {"role": "tool", "content": ""}]
    assert prompter.encode_chat(Chat(chat), 100).ignored == ["chat[0].content"]
