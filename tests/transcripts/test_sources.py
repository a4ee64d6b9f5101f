"""One conversation, as each tool writes it, gives one plain chat. What can't be read is named."""

import json

import pandas
import pyarrow
import pytest
from pyarrow import ipc, parquet

from lensport import LensportError
from lensport.datasets.corpus import read_corpus
from lensport.datasets.formats import format_of
from lensport.datasets.lines import zipfile, zstd
from lensport.datasets.records import Dataset
from lensport.datasets.transcript_file import read_transcript
from lensport.text.chat import Chat
from lensport.transcripts.document import transcript_in
from tests.support.templates import prompter_of, text_of

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]({{ m.reasoning_content }}){{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)
SYSTEM, ASK, WHY, RESULT, ANSWER = "Be brief.", 'It\'s "dark" } {\n\\ é None', "A lamp.", "on", "Done."
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}
FUNCTION = {"name": "lamp", "description": "Switch", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ROOM, LEVEL = {"room": "hall"}, {"level": 2.0}
EXPECTED = (
    f"{json.dumps(TOOLS)}[system](){SYSTEM}[user](){ASK}"
    f'[assistant]({WHY})lamp{{"room": "hall"}}dim{{"level": 2.0}}[tool](){RESULT}[assistant](){ANSWER}'
)


def calls(arguments):
    pairs = (("lamp", ROOM), ("dim", LEVEL))
    return [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments(x)}} for name, x in pairs
    ]


def chat(arguments=lambda given: given):
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": ASK},
        {"role": "assistant", "content": None, "reasoning_content": WHY, "tool_calls": calls(arguments)},
        {"role": "tool", "tool_call_id": "lamp", "content": RESULT},
        {"role": "assistant", "content": ANSWER},
    ]


def text(words, kind="text"):
    return {"type": kind, "text": words}


OPENAI = {"model": "m", "messages": chat(lambda given: json.dumps(given, separators=",:")), "tools": TOOLS}
ANTHROPIC = {
    "system": [text(SYSTEM) | {"cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "lamp", "description": "Switch", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": [text(ASK[:5]), text(ASK[5:])]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": WHY, "signature": "x"},
                {"type": "tool_use", "id": "lamp", "name": "lamp", "input": ROOM},
                {"type": "tool_use", "id": "dim", "name": "dim", "input": LEVEL},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "lamp", "content": [text(RESULT)]}]},
        {"role": "assistant", "content": [text(ANSWER)]},
    ],
}
INSPECT = {
    "id": 1,
    "input": ASK,
    "messages": [
        {"id": "a", "role": "system", "content": SYSTEM},
        {"id": "b", "role": "user", "content": "attachment://f00", "source": "input"},
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": WHY, "redacted": False}],
            "tool_calls": [
                {"id": "lamp", "function": "lamp", "arguments": ROOM, "type": "function"},
                {"id": "dim", "function": "dim", "arguments": LEVEL, "type": "function"},
            ],
        },
        {"role": "tool", "content": RESULT, "tool_call_id": "lamp", "function": "lamp"},
        {"role": "assistant", "content": [text(ANSWER)]},
    ],
    "events": [{"event": "sample_init"}, {"event": "model", "tools": [FUNCTION]}],
    "attachments": {"f00": ASK},
}
SOURCES = {
    "plain": {"messages": chat(), "tools": TOOLS},
    "openai": OPENAI,
    "openai batch": {"custom_id": "a", "body": OPENAI},
    "openai log": {
        "request": OPENAI | {"messages": OPENAI["messages"][:-1]},
        "response": {"choices": [{"message": {"role": "assistant", "content": ANSWER, "refusal": None}}]},
    },
    "openai responses": {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            {"type": "message", "role": "user", "content": [text(ASK, "input_text")]},
            {"type": "reasoning", "summary": [text(WHY, "summary_text")]},
            {"type": "function_call", "call_id": "lamp", "name": "lamp", "arguments": json.dumps(ROOM)},
            {"type": "function_call", "call_id": "dim", "name": "dim", "arguments": json.dumps(LEVEL)},
            {"type": "function_call_output", "call_id": "lamp", "output": RESULT},
        ],
        "output": [{"type": "message", "role": "assistant", "content": [text(ANSWER, "output_text")]}],
    },
    "anthropic": ANTHROPIC,
    "anthropic batch": {"custom_id": "a", "params": ANTHROPIC},
    "inspect": INSPECT,
    "trl": {"prompt": chat()[:2], "completion": chat()[2:], "tools": json.dumps(TOOLS)},
    "sharegpt": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": ASK},
            {
                "from": "function_call",
                "value": json.dumps([call["function"] for call in calls(dict)]),
                "reasoning_content": WHY,
            },
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": ANSWER},
        ],
    },
    "json text": {"messages": json.dumps(chat()), "tools": [json.dumps(tool) for tool in TOOLS]},
    "json text twice": {"messages": json.dumps(json.dumps(chat())), "tools": TOOLS},
    "roles in capitals": {"messages": [each | {"role": each["role"].title()} for each in chat()], "tools": TOOLS},
    "each message as text": {"messages": [json.dumps(message) for message in chat()], "tools": TOOLS},
    "parts as text": {
        "messages": [{key: x if isinstance(x, str | None) else json.dumps(x) for key, x in m.items()} for m in chat()],
        "tools": TOOLS,
    },
    "blocks as text": ANTHROPIC
    | {"messages": [m | {"content": json.dumps(m["content"])} for m in ANTHROPIC["messages"]]},
}


def rendered(given):
    return text_of(prompter_of(TEMPLATE), Chat(given["chat"], given.get("tools")).closed())


def records_in(path, column=None, **options):
    return list(Dataset(path, format_of(path, "auto", column), column, **options).records())


def saved(folder, *records):
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "data.jsonl"


@pytest.mark.parametrize("source", SOURCES)
def test_a_scan_a_corpus_a_transcript_and_the_viewers_route_read_each_source_alike(source, server, tmp_path):
    path = saved(tmp_path, SOURCES[source])
    (record,) = records_in(path)
    assert rendered(record.given) == EXPECTED
    assert read_corpus(path, 1)[0].fields() == read_transcript(path).fields() == record.given
    answer = server.post_to("/v1/lens/transcript", text=json.dumps(SOURCES[source], indent=1)).json()
    assert (answer["chat"], answer["tools"]) == (record.given["chat"], TOOLS)


def write_arrow_stream(table, path):
    with ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.jsonl.zst": lambda frame, path: path.write_bytes(
        zstd.compress(frame.to_json(orient="records", lines=True).encode())
    ),
    "columns.json": lambda frame, path: frame.to_json(path),
    "index.json": lambda frame, path: frame.to_json(path, orient="index"),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "table.json": lambda frame, path: frame.to_json(path, orient="table"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.arrow": lambda frame, path: write_arrow_stream(pyarrow.Table.from_pandas(frame), path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("through_arrow", [False, True], ids=["pandas", "datasets"])
def test_every_way_of_saving_a_table_gives_the_same_chats(name, through_arrow, tmp_path):
    """`datasets` saves by way of Arrow and then pandas, which pads objects with nulls and turns lists into arrays."""
    rows = [{"label": label, "system": SYSTEM, "messages": chat()[1:], "tools": TOOLS} for label in "ab"]
    frame = pyarrow.Table.from_pylist(rows).to_pandas() if through_arrow else pandas.DataFrame(rows)
    WRITERS[name](frame, tmp_path / name)
    records = records_in(tmp_path / name, keep=("label",))
    assert [record.fault or rendered(record.given) for record in records] == [EXPECTED] * 2
    assert [record.kept for record in records] == [{"label": "a"}, {"label": "b"}]


def test_inspects_logs_give_a_record_for_each_sample(tmp_path):
    failed = {"role": "tool", "content": "", "function": "lamp", "error": {"type": "timeout", "message": "Too slow"}}
    samples = [INSPECT, {"id": 2, "messages": [failed], "metadata": {"label": "x"}}]
    log = {"version": 2, "eval": {"task": "t"}, "samples": samples, "reductions": [{"scorer": "s"}]}
    (tmp_path / "log.json").write_text(json.dumps(log, indent=2))
    with zipfile.ZipFile(tmp_path / "log.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", "{}")
        for sample in samples:
            archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
    for name in ("log.json", "log.eval"):
        first, second = records_in(tmp_path / name, keep=("metadata.label",))
        assert rendered(first.given) == EXPECTED
        assert second.given == {"chat": [{"role": "tool", "name": "lamp", "content": "Error: Too slow"}]}
        assert (first.kept, second.kept) == ({"metadata.label": None}, {"metadata.label": "x"})
        with pytest.raises(LensportError, match=r"transcripts; .*lensport scan"):
            read_transcript(tmp_path / name)


def test_prompts_and_their_completions(tmp_path):
    ask, yes, no = (
        {"role": role, "content": x} for role, x in (("user", "A?"), ("assistant", "Y"), ("assistant", "N"))
    )
    path = saved(
        tmp_path,
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": [ask], "completion": "Y"},
        {"prompt": [ask], "chosen": [yes], "rejected": [no]},
        {"text": '[{"a": 1}] is JSON, and no chat'},
    )
    found = records_in(path)
    assert [record.given for record in found] == [
        {"prompt": "The sky is blue."},
        {"chat": [ask, yes]},
        {"chat": [ask]},
        {"prompt": '[{"a": 1}] is JSON, and no chat'},
    ]
    assert [record.unread for record in found] == [(), (), ("chosen", "rejected"), ()]
    assert records_in(path, "rejected")[2].given == {"chat": [ask, no]}
    assert records_in(path, "prompt")[0].given == {"prompt": "The sky is"}


def test_fields_that_are_left_out_are_named(tmp_path, capsys):
    secret = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("Hi")]}
    Dataset(saved(tmp_path, {"messages": [secret], "verdict": 1}), "jsonl", None).survey(None)
    assert "'verdict', 'messages[].content[] (redacted reasoning)'" in capsys.readouterr().err
    parquet.write_table(pyarrow.table({"text": ["a"], "reply": ["b"]}), tmp_path / "a.parquet")
    Dataset(tmp_path / "a.parquet", "parquet", None).survey(None)
    assert "'reply'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0] has the type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text must be"),
        ({"messages": [{"role": "user", "content": 4}]}, "messages[0].content must be"),
        ({"messages": [chat()[0], {"content": "a"}]}, "messages[1].role must be"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "conversations[0].from is 'narrator'"),
        ({"messages": chat(lambda _: '{"cut')}, "messages[2].tool_calls[0].function.arguments is neither"),
        ({"messages": repr(chat())[:-9]}, "messages is neither whole JSON"),
        ({"messages": f"[{chat()[0]}\n ...\n {chat()[1]}]"}, "messages is neither whole JSON"),
        ({"messages": "[{'role': __import__('os').getcwd()}]"}, "messages is neither whole JSON"),
        ({"messages": f"<b>{chat()}</b>"}, "messages is neither whole JSON"),
        ({"messages": chat(), "tools": "lamp"}, "tools is neither"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_record_and_field(record, cause, tmp_path):
    _, bad = records_in(saved(tmp_path, {"text": "Fine"}, record))
    assert bad.fault.startswith(f"line 2: {cause}") and not bad.given


def test_a_transcript_may_be_a_bare_list_or_a_message_on_each_line(server):
    messages = chat()[:2]
    for given in (json.dumps(messages), "\n".join(map(json.dumps, messages)), repr(messages)):
        assert transcript_in(given).chat == messages
    for given, cause in [("{oops", "not JSON"), ("[]", "holds no chat"), ('{"text": "a"}', "holds no chat")]:
        answer = server.post_to("/v1/lens/transcript", text=given)
        assert answer.status_code == 400 and cause in answer.json()["message"]


def test_a_route_takes_blocks_and_names_the_messages_as_they_were_sent(lens):
    sent = [{"role": "user", "content": [{"type": "tool_result", "content": "x"}, text("y")]}, chat()[-1]]
    plain = [{"role": "tool", "content": "x"}, {"role": "user", "content": "y"}, chat()[-1]]
    ours, theirs = (lens.tokenize(chat=each) for each in (sent, plain))
    assert [token.id for token in ours] == [token.id for token in theirs]
    assert [token.message for token in ours] == [{0: 0, 1: 0, 2: 1}.get(token.message) for token in theirs]
