"""A chat gives transformers' ids, or both refuse it."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lensport
from lensport import LensportError
from lensport.text.chat import Chat, ChatTemplate
from lensport.text.prompts import Prompter
from lensport_schemas.manifest import TextRules
from tests.support import tiny
from tests.support.commands import QUICK_FIT
from tests.support.commands import lensport as command

TEMPLATES = [
    tiny.TEMPLATE,
    # Reasoning, tool calls and a switch, as agents' models have.
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}"
    "{% if m.name is defined %}:{{ m.name }}{% endif %}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think/>{% endif %}{% endif %}",
    # One that is strict about roles, keeps state, and tests for keys.
    "{% set seen = namespace(role='') %}{% for m in messages %}"
    "{% if m.role == seen.role %}{{ raise_exception('roles must alternate') }}{% endif %}{% set seen.role = m.role %}"
    "{% if 'thinking' in m %}({{ m.thinking }}){% endif %}{% generation %}{{ m.content + ' ' }}{% endgeneration %}"
    "{{ m | length }}{% endfor %}",
]
TEXT = st.text("ab {}\n\u00e9\u65e5<>/s", max_size=6)
CALL = st.builds(lambda x: {"type": "function", "function": {"name": "f", "arguments": {"x": x}}}, TEXT | st.just(8.0))
MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user", "assistant", "tool"]),
        "content": TEXT | st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}), min_size=1),
    },
    optional={
        "name": TEXT | st.none(),
        "reasoning_content": TEXT,
        "tool_calls": st.lists(CALL, max_size=2),
        "tool_call_id": TEXT,
    },
)
TOOLS = [{"type": "function", "function": {"name": "f", "description": "\u00e9"}}]
BACKEND = tiny.byte_level_tokenizer(60)
REFERENCE = transformers.PreTrainedTokenizerFast(tokenizer_object=BACKEND, bos_token="<s>", eos_token="</s>")
RULES = TextRules(added_bos_id=None, eos_ids=[1], embedding_rows=400, template_tokens=REFERENCE.special_tokens_map)
PROMPTERS = {each: Prompter(REFERENCE.backend_tokenizer.to_str(), {"default": each}, RULES) for each in TEMPLATES}


def joined(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@pytest.mark.parametrize("template", TEMPLATES, ids=["plain", "agent", "strict"])
@settings(max_examples=120)
@given(
    messages=st.lists(MESSAGE, min_size=1, max_size=3),
    tools=st.sampled_from([None, TOOLS]),
    variables=st.fixed_dictionaries({}, optional={"enable_thinking": st.booleans()}),
    ending=st.sampled_from([(False, False), (True, False), (False, True)]),
)
def test_a_chat_gives_transformers_ids_or_both_refuse(template, messages, tools, variables, ending):
    chat = Chat(messages, tools, variables, *ending)
    options = {"add_generation_prompt": ending[0], "continue_final_message": ending[1], **variables}
    if template != TEMPLATES[1]:
        # Only that template reads parts, and transformers would print the list or fail on it.
        messages = [each | {"content": joined(each["content"])} for each in messages]
    try:
        expected = REFERENCE.apply_chat_template(messages, tools, chat_template=template, return_dict=False, **options)
    except Exception:
        with pytest.raises(LensportError):
            PROMPTERS[template].chat_ids(chat)
    else:
        assert PROMPTERS[template].chat_ids(chat) == expected


@pytest.mark.parametrize(
    "template",
    ["{{ namespace(_x=1) }}", "{% set n = namespace() %}{% set n._x = 1 %}", "{{ dict.update(messages[0], a=1) }}"],
)
def test_the_sandbox_is_as_strict_as_transformers(template):
    with pytest.raises(LensportError, match="refused this chat"):
        ChatTemplate(template, {}).render(Chat([{"role": "user", "content": "a"}]))


def test_every_field_of_a_request_reaches_the_template(tmp_path):
    messages = [{"role": "tool", "name": "f", "content": "4", "tool_call_id": "c1", "reasoning_content": "so"}]
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    model = tiny.save_model(tmp_path / "model", "gpt_neox", template=None, num_hidden_layers=1)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES[1]}))
    command("export", model, "--out", tmp_path / "out", *QUICK_FIT)
    with lensport.open(tmp_path / "out") as lens:
        grid = lens.analyze(chat=messages, max_new_tokens=0, sites=[], **options).collect()
    arguments = {"chat_template": TEMPLATES[1], "add_generation_prompt": True, "enable_thinking": False}
    assert grid.token_ids.tolist() == REFERENCE.apply_chat_template(messages, TOOLS, return_dict=False, **arguments)
