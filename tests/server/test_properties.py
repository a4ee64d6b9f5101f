"""Requests from the schema and near it never get a 500 or an invalid line."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.protocol import valid_messages, validator_of

REQUEST = validator_of("request")
IDS = st.integers(0, 3057)
SITES = st.lists(st.sampled_from(["block.000.post", "block.001.post", "block.002.post"]), max_size=4)
TEXT = st.text(min_size=1, max_size=8)
EDIT = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["steer", "ablate", "swap"]),
        "sites": SITES.filter(bool),
        "token_id": IDS,
        "with_token_id": IDS,
        "strength": st.floats(-100, 100),
    },
    optional={"positions": st.lists(st.integers(0, 9) | st.just(2**53 - 1), max_size=3)},
)
VECTOR = st.floats(0.1, 1e6).map(lambda size: [size, -1] * 16)
VECTOR_EDIT = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["steer", "ablate", "add", "patch"]),
        "sites": st.just(["block.001.post"]),
        "strength": st.floats(-100, 100),
        "vector": VECTOR,
        "vectors": st.tuples(VECTOR).map(list),
        "positions": st.tuples(st.integers(0, 9)).map(list),
    }
)
INPUTS = {
    "prompt": TEXT,
    "chat": st.lists(
        st.fixed_dictionaries({"role": TEXT | st.just("assistant"), "content": TEXT}), min_size=1, max_size=2
    ),
    "input_token_ids": st.lists(IDS, min_size=1, max_size=6),
}
OPTIONS = {
    "temperature": st.floats(0, allow_infinity=False),
    "top_k": st.integers(1, 12) | st.sampled_from([2.0, 70]),
    "modes": st.lists(st.sampled_from(["jacobian", "logit"]), min_size=1, max_size=3),
    "sites": st.none() | SITES,
    "filter_non_word_tokens": st.booleans(),
    "pinned_token_ids": st.none() | st.lists(IDS, max_size=3),
    "seed": st.integers(0, 2**53 - 1),
    "logprobs": st.booleans(),
    "interventions": st.lists(EDIT | VECTOR_EDIT, max_size=3),
    "lens": st.sampled_from([None, "jacobian"]),
    "read_positions": st.lists(st.integers(-9, 9), max_size=3),
    "probes": st.lists(VECTOR, max_size=2),
    "concepts": st.lists(st.fixed_dictionaries({"name": st.just("x"), "terms": st.just(["a", "b c d"])}), max_size=1),
    "concept_sites": SITES,
    "stop": st.text("ab", min_size=1) | st.lists(st.text("aé", min_size=1), max_size=2),
    "top_p": st.floats(0, 1),
    "cache_salt": st.sampled_from([None, "a", "b"]),
}
CHAT_OPTIONS = {
    "tools": st.lists(st.fixed_dictionaries({"name": TEXT}), max_size=2),
    "chat_template_kwargs": st.fixed_dictionaries({"enable_thinking": st.booleans()}),
    "add_generation_prompt": st.booleans(),
    "continue_final_message": st.just(False),
    "read_from": st.integers(-99, 99),
}
VALID = st.one_of(
    st.fixed_dictionaries({name: value, "max_new_tokens": st.integers(0, 3)}, optional=OPTIONS)
    for name, value in INPUTS.items()
) | st.fixed_dictionaries({"chat": INPUTS["chat"], "max_new_tokens": st.just(1)}, optional=CHAT_OPTIONS)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
JUNK = st.recursive(
    SCALARS | st.sampled_from([2**53, 10**400, "\udc00", -1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "role", "\ud800"]), inner),
    max_leaves=4,
)


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def answer(server, body):
    response = server.post(body)
    last = valid_messages(response.content)[-1]
    assert (response.status_code, last.get("code")) in {
        (200, None),
        (400, "invalid_request"),
        (400, "unsupported_site"),
    }
    return last


def test_the_strategies_cover_the_schema():
    assert {*INPUTS, *OPTIONS, *CHAT_OPTIONS, "max_new_tokens"} == set(
        REQUEST.schema["$defs"]["AnalyzeRequest"]["properties"]
    )


@settings(max_examples=80)
@given(body=VALID)
def test_valid_requests_end_in_done(server, body):
    REQUEST.validate(body)
    assert answer(server, json.dumps(body))["kind"] == "done"


@settings(max_examples=300)
@given(body=VALID, junk=JUNK, data=st.data())
def test_requests_with_one_wrong_value_are_refused_if_the_schema_refuses_them(server, body, junk, data):
    holder, key = data.draw(st.sampled_from(list(places_in(body))))
    holder[key] = junk
    assert answer(server, json.dumps(body))["kind"] == "error" or REQUEST.is_valid(body)


@settings(max_examples=100)
@given(body=VALID, start=st.integers(0, 80), cut=st.integers(0, 3), noise=st.binary(max_size=3))
def test_damaged_bodies_get_a_valid_answer(server, body, start, cut, noise):
    text = json.dumps(body).encode()
    assert answer(server, text[:start] + noise + text[start + cut :])["kind"] in ("done", "error")
