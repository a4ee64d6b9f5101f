"""The three endpoints and every request field, over a real socket."""

import base64
import json
import unicodedata

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.oracle import assert_matches, tokens_of
from tests.support.protocol import PUBLISHED, valid_messages, validator_of

PROMPT = "A café\u2028sign \U0001f980 says"
SITES = ["block.000.post", "block.001.post", "block.002.post"]


def ids_of(messages):
    return [token["id"] for token in tokens_of(messages)]


def test_a_stream_is_pytorchs(server, oracle):
    messages, prompt = server.analyze(prompt=PROMPT, max_new_tokens=6), oracle.tokenizer(PROMPT).input_ids
    meta, listed, *tokens, done = messages
    expected = oracle.greedy(prompt, 6)
    assert (meta["sites"], meta["modes"], meta["vocab_size"]) == (SITES, ["jacobian", "logit"], oracle.real)
    assert [token["id"] for token in listed["tokens"]] == prompt
    assert [(t["position"], t["id"], t["generated"]) for t in tokens] == [
        (position, token_id, position >= len(prompt)) for position, token_id in enumerate(expected)
    ]
    assert (done["sequence_length"], done["prompt_length"]) == (len(expected), len(prompt))
    assert (done["completion"], done["finish_reason"]) == (oracle.tokenizer.decode(expected[len(prompt) :]), "length")
    assert_matches(oracle, messages)


def test_tokens_carry_their_exact_bytes(server):
    tokens = server.analyze(prompt=PROMPT, max_new_tokens=0, sites=[])[1]["tokens"]
    parts = [base64.b64decode(token["bytes_base64"]) for token in tokens]
    assert b"".join(parts) == PROMPT.encode()
    assert [token["text"] for token in tokens] == [part.decode(errors="replace") for part in parts]
    assert "\ufffd" in [token["text"] for token in tokens]


def test_results_follow_the_request_and_repeats_count_once(server, oracle):
    sites = [SITES[2], SITES[0], SITES[2]]
    messages = server.analyze(prompt="ab", max_new_tokens=2, sites=sites, modes=["logit", "jacobian", "logit"])
    cells = [(result["site"], result["mode"]) for result in messages[2]["results"]]
    assert cells == [(site, mode) for site in sites[:2] for mode in ("logit", "jacobian")]
    assert_matches(oracle, messages)


@pytest.mark.parametrize("sites", [[], SITES[:1]])
def test_generation_does_not_depend_on_the_sites(sites, server, oracle):
    messages = server.analyze(prompt="Go on", max_new_tokens=5, sites=sites, filter_non_word_tokens=True)
    assert ids_of(messages) == oracle.greedy(oracle.tokenizer("Go on").input_ids, 5)
    assert {len(token["results"]) for token in tokens_of(messages)} == {2 * len(sites)}


@pytest.mark.parametrize("pins", [None, [0, 40, 700]])
def test_the_word_filter_ranks_words_and_leaves_pins_alone(pins, server, oracle):
    texts = [oracle.tokenizer.decode([i], skip_special_tokens=True) for i in range(oracle.real)]
    words = np.array([any(unicodedata.category(c)[0] in "LN" for c in text) for text in texts])
    messages = server.analyze(prompt=PROMPT, max_new_tokens=2, filter_non_word_tokens=True, pinned_token_ids=pins)
    assert all(words[e["id"]] for token in tokens_of(messages) for r in token["results"] for e in r["top"])
    assert_matches(oracle, messages, allowed=words)


@pytest.mark.parametrize(
    "chat",
    [
        [{"role": "system", "content": "{{ 7 * 7 }}"}, {"role": "user", "content": "{% raw %}Hi"}],
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}],
    ],
)
def test_chat_gives_the_ids_of_apply_chat_template(chat, server, oracle):
    prefill = chat[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not prefill, "continue_final_message": prefill, "return_dict": False}
    expected = oracle.tokenizer.apply_chat_template(chat, **options)
    assert ids_of(server.analyze(chat=chat, max_new_tokens=0, sites=[])) == expected


def test_generation_stops_at_the_eos_and_shows_it(server):
    push = {"kind": "steer", "sites": SITES[-1:], "token_id": 1, "strength": 50, "positions": [4]}
    *_, before, last, done = server.analyze(input_token_ids=[70, 71, 72, 73], interventions=[push])
    assert (last["position"], last["id"], len(last["results"])) == (5, 1, 6)
    assert (done["finish_reason"], done["completion"], done["sequence_length"]) == ("stop", before["text"], 6)


def test_new_tokens_are_lowered_to_the_room_left(server):
    meta, *_, done = server.analyze(input_token_ids=[70] * (tiny.CONTEXT - 2), max_new_tokens=2**53 - 1, sites=[])
    assert (meta["max_new_tokens"], done["sequence_length"]) == (2, tiny.CONTEXT)


def test_the_seed_that_was_used_repeats_a_sample(server):
    request = {"prompt": "Dice", "max_new_tokens": 12, "temperature": 1.5, "sites": []}
    first = server.analyze(**request)
    assert server.analyze(**request, seed=first[0]["seed"])[:-1] == first[:-1]
    assert ids_of(server.analyze(**request, seed=first[0]["seed"] + 1)) != ids_of(first)


def test_a_tiny_temperature_is_greedy(server):
    cold, greedy = (server.analyze(prompt="Cold", max_new_tokens=4, temperature=t, sites=[]) for t in (1e-320, 0))
    assert ids_of(cold) == ids_of(greedy)


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": "ab", "top_k": 3.0, "max_new_tokens": 1e0, "unknown": {"a": [1]}, "chat": null}',
        b'\xef\xbb\xbf{"prompt": "ab", "top_k": 3, "max_new_tokens": 1}\r\n',
        '{"prompt": "ab", "top_k": 3, "max_new_tokens": 1}'.encode("utf-16"),
    ],
)
def test_all_that_the_schema_accepts_is_accepted(body, server):
    response = server.post(body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert valid_messages(response.content)[1:] == server.analyze(prompt="ab", top_k=3, max_new_tokens=1)[1:]


def edit(**fields):
    return {"prompt": "a", "interventions": [{"kind": "ablate", "sites": SITES, "token_id": 5} | fields]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff{", "not JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b"[" * 100_000, "max_json_depth"),
        ([], "object"),
        ({}, "exactly one"),
        ({"prompt": "a", "input_token_ids": [3]}, "prompt and input_token_ids"),
        ({"prompt": ""}, "empty"),
        ({"chat": []}, "no messages"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a", "top_k": True}, "top_k"),
        ({"prompt": "a", "top_k": "8"}, "top_k"),
        ({"prompt": "a", "top_k": 257}, "max_top_k"),
        ({"prompt": "a", "modes": []}, "modes"),
        ({"prompt": "a", "pinned_token_ids": [3] * 257}, "max_pins"),
        ({"prompt": "a", "pinned_token_ids": [3058]}, "3058"),
        ({"input_token_ids": [2**40]}, "real tokens"),
        ({"input_token_ids": [3] * (tiny.CONTEXT + 1)}, "max_context"),
        ({"prompt": "word " * 800_000}, "max_context"),
        ({"chat": [{"role": "user", "content": "a"}] * 257}, "max_chat_messages"),
        (edit(kind="zap"), "zap"),
        (edit(kind="steer"), "strength"),
        (edit(kind="swap", with_token_id=3058), "3058"),
        ({"prompt": "a", "interventions": edit()["interventions"] * 17}, "max_interventions"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_bad_input_gets_one_line_that_names_the_cause(body, cause, server):
    response = server.post(body if isinstance(body, bytes) else json.dumps(body))
    (error,) = valid_messages(response.content)
    assert (response.status_code, error["code"]) == (400, "invalid_request")
    assert cause in error["message"]


def test_an_unknown_site_is_named_with_those_there_are(server):
    (error,) = server.analyze(prompt="a", sites=["block.009.post"])
    assert error["code"] == "unsupported_site"
    assert "'block.009.post'" in error["message"] and f"{SITES[0]} to {SITES[-1]}" in error["message"]


def test_the_body_limit_is_exact(server):
    body = b'{"prompt": "a", "max_new_tokens": 0}'.ljust(4 * 2**20)
    assert server.post(body).status_code == 200
    response = server.post(body + b" ")
    assert response.status_code == 413
    assert "max_body_bytes" in valid_messages(response.content)[0]["message"]


@pytest.mark.parametrize(("path", "status"), [("/nowhere", 404), ("/v1/lens/analyze", 405)])
def test_wrong_routes_get_an_error_line(path, status, server):
    response = server.get(path, headers={"Accept": "application/x-ndjson"})
    assert (response.status_code, valid_messages(response.content)[0]["kind"]) == (status, "error")


def test_health_and_manifest_describe_the_bundle(server, bundle):
    stored, served = manifest_of(bundle), server.get("/v1/lens/manifest").json()
    health = {"status": "ok", "protocol": "blah-lens-http/1", "model_revision": stored["model"]["revision"]}
    assert server.get("/healthz").json() == health
    validator_of("manifest").validate(served)
    assert (served["model"], served["sites"]) == (stored["model"], stored["sites"])
    assert (stored["execution"]["mode"], served["execution"]["mode"]) == ("precomputed_only", "remote_http")
    assert served["execution"]["public_runtime_url"] == server.url


def test_the_openapi_document_describes_real_lines(server):
    document = server.get("/openapi.json").json()
    answer = document["paths"]["/v1/lens/analyze"]["post"]["responses"]["200"]["content"]["application/x-ndjson"]
    validator = Draft202012Validator(answer["schema"] | {"components": document["components"]})
    assert all(map(validator.is_valid, server.analyze(prompt="a", max_new_tokens=1, pinned_token_ids=[4])))
    assert not validator.is_valid({"kind": "done"})


@pytest.mark.skipif(PUBLISHED is None, reason="LENS_PROTOCOL_SCHEMA does not name the published schema")
def test_our_request_has_the_published_fields_and_defaults(server):
    Draft202012Validator(PUBLISHED["GET /healthz"]["response"]).validate(server.get("/healthz").json())
    defaults = {n: f["default"] for n, f in PUBLISHED["POST /v1/lens/analyze"]["request"]["properties"].items()}
    assert server.analyze(**defaults | {"prompt": "a"}) == server.analyze(prompt="a")
