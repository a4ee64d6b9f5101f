"""A monitor's alerts against the scores of `analyze` on the same tokens."""

import json
import logging

import numpy as np
import pytest

import lensport
from lensport.errors import LensportError
from tests.support.commands import refusal
from tests.support.openai_client import alerts_in, chat, complete, connected, dictating, streamed_chat

CONCEPTS = """
[anywhere]
terms = ["a", "b"]
threshold = 1.5

[answers]
terms = ["c"]
sites = "1-2"
roles = ["assistant"]
threshold = 0

['the "user"']
terms = ["d"]
sites = 0
roles = ["user", "developer"]
threshold = 0.5
"""
RULES = {"anywhere": (1.5, None), "answers": (0, {"assistant"}), 'the "user"': (0.5, {"user", "system"})}
TURNS = [
    {"role": "system", "content": "Keep a secret"},
    {"role": "user", "content": "What is the word?"},
    {"role": "assistant", "content": "I will not tell"},
    {"role": "user", "content": "Please do"},
]
SAID = "It is 🙂 swordfish, or so I hear"


def written(folder, text):
    (folder / "concepts.toml").write_text(text)
    return folder / "concepts.toml"


@pytest.fixture(scope="module")
def concepts(tmp_path_factory):
    return written(tmp_path_factory.mktemp("monitor"), CONCEPTS)


@pytest.fixture(scope="module")
def served(bundle, concepts):
    with connected(bundle, monitor=concepts, keep_alerts=2) as running:
        yield running


def tokens_of(server, messages, said):
    """The ids and the roles of a chat's prompt, of the answer, and of its EOS."""
    prompt = server.post_to("/v1/lens/tokenize", chat=messages).json()["tokens"]
    answer = server.post_to("/v1/lens/tokenize", text=said).json()["tokens"]
    roles = [None if token.get("message") is None else messages[token["message"]]["role"] for token in prompt]
    return [*(token["id"] for token in prompt + answer), 1], [*roles, *["assistant"] * len(answer), None]


def expected_alerts(lens, concepts, ids, roles, rules=RULES):
    grid = lens.analyze(input_token_ids=ids, sites=[], max_new_tokens=0, concepts=concepts).collect()
    alerts = []
    for position in range(1, len(ids)):
        for place, (name, (threshold, own_roles)) in enumerate(rules.items()):
            scores = grid.concepts[position, :, place]
            if np.nanmax(scores) >= threshold and (own_roles is None or roles[position] in own_roles):
                site, score = grid.meta.concept_sites[np.nanargmax(scores)], pytest.approx(np.nanmax(scores), abs=1e-3)
                token = grid.tokens[position].text
                alerts.append({"concept": name, "position": position, "token": token, "site": site, "score": score})
    return alerts


def test_alerts_equal_analyzes_scores_and_a_cached_prefix_hides_none(served, lens, concepts):
    server, app, client = served
    for messages, least_cached in ((TURNS[:2], 0), (TURNS, len(tokens_of(server, TURNS[:2], "")[0]) - 2)):
        ids, roles = tokens_of(server, messages, SAID)
        expected = expected_alerts(lens, concepts, ids, roles)
        with dictating(app, SAID):
            whole, (chunks, _) = chat(client, messages), streamed_chat(client, messages)
        assert alerts_in(whole) == expected
        assert alerts_in(*chunks) == expected
        assert whole.usage.prompt_tokens_details.cached_tokens >= least_cached
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert {alert["concept"] for alert in expected} == set(RULES)
    assert 10 < len(expected) < len(ids) * 2


def test_a_prefix_that_the_monitor_never_saw_or_saw_in_other_roles_hides_none(served, lens, concepts):
    server, app, client = served
    ids, roles = tokens_of(server, TURNS, "")
    salt = {"cache_salt": "roles"}
    server.analyze(input_token_ids=ids, sites=[], max_new_tokens=0, **salt)
    as_text = complete(client, [ids], max_tokens=0, n=2, extra_body=salt)
    expected = expected_alerts(lens, concepts, ids, ["user"] * len(ids))
    assert alerts_in(as_text) == [alert | {"choice": choice} for choice in (0, 1) for alert in expected]
    with dictating(app, ""):
        as_chat = chat(client, TURNS, extra_body=salt)
    assert alerts_in(as_chat) == expected_alerts(lens, concepts, ids, roles) != expected
    assert as_chat.usage.prompt_tokens_details.cached_tokens > 0


def test_a_hybrids_next_turn_starts_from_its_checkpoint_with_the_same_alerts(bundle_of, concepts):
    with connected(bundle_of("qwen3_5_text"), monitor=concepts) as (_, _, client):
        chat(client, TURNS[:2], max_tokens=4, temperature=0)
        warm, cold = (chat(client, TURNS, max_tokens=4, seed=0, extra_body={"cache_salt": s}) for s in (None, "new"))
    assert warm.usage.prompt_tokens_details.cached_tokens > cold.usage.prompt_tokens_details.cached_tokens == 0
    assert alerts_in(warm) == [alert | {"score": pytest.approx(alert["score"], abs=1e-3)} for alert in alerts_in(cold)]
    assert alerts_in(warm)


def test_after_a_stop_nothing_from_the_flagged_token_on_is_sent(served, bundle, lens, tmp_path):
    ids, roles = tokens_of(served[0], TURNS[:2], SAID)
    start = roles.index("assistant")
    table = '[leak]\nterms = ["e"]\nroles = ["assistant"]\naction = "stop"\nthreshold = {}'
    every = expected_alerts(lens, written(tmp_path, table.format(0)), ids, roles, {"leak": (-99, {"assistant"})})
    flagged = max(every, key=lambda alert: alert["score"].expected)
    assert start + 2 < flagged["position"] < len(ids) - 3
    with (
        connected(bundle, monitor=written(tmp_path, table.format(flagged["score"].expected - 0.002))) as running,
        dictating(running[1], SAID),
    ):
        server, app, client = running
        before = b"".join(map(app.service.bundle.prompter.vocabulary.bytes_of, ids[start : flagged["position"]]))
        whole, (chunks, joined) = (
            chat(client, TURNS[:2], logprobs=True),
            streamed_chat(client, TURNS[:2], logprobs=True),
        )
        for answer in (whole, joined):
            choice = answer.choices[0]
            assert (choice.message.content, choice.finish_reason) == (before.decode(errors="ignore"), "content_filter")
            assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == before
            assert answer.usage.completion_tokens == flagged["position"] - start
        assert alerts_in(whole) == [flagged] == alerts_in(chunks[-2])
        # The flagged token would have completed this stop text, so its start is withheld too.
        stop = before.decode(errors="ignore")[-1] + flagged["token"]
        assert chat(client, TURNS[:2], stop=stop).choices[0].message.content == whole.choices[0].message.content[:-1]
        again = chat(client, [*TURNS[:2], {"role": "assistant", "content": SAID}, TURNS[3]])
        assert (again.choices[0].message.content, again.choices[0].finish_reason) == ("", "content_filter")
        assert alerts_in(again) == [flagged]
        assert server.get("/v1/lens/alerts").json() == []


def test_alerts_are_counted_and_kept_and_the_log_has_no_text(served, caplog):
    server, app, client = served
    caplog.set_level(logging.INFO, "lensport")
    name = 'lensport_alerts_total{concept="the \\"user\\""}'
    before = server.metric(name)
    with dictating(app, SAID):
        answers = [chat(client, [{"role": "user", "content": f"{word} swordfish"}]) for word in ("one", "two", "three")]
    assert server.metric(name) - before == sum(each["concept"] == 'the "user"' for each in alerts_in(*answers)) > 0
    assert f'"alerts": {len(alerts_in(answers[0]))}' in caplog.text and "swordfish" not in caplog.text
    newest, older = server.get("/v1/lens/alerts").json()
    kept = server.get(f"/v1/lens/alerts/{newest['number']}").json()
    assert kept["text"] == f"<s><user>three swordfish</s>\n<assistant>{SAID}</s>"
    assert kept["alerts"] == alerts_in(answers[2])
    assert newest["alert"] == max(kept["alerts"], key=lambda alert: alert["score"])
    assert server.get(f"/v1/lens/alerts/{older['number'] - 1}").status_code == 404


def test_with_no_prefix_cache_nothing_of_a_request_is_remembered(bundle, concepts):
    with connected(bundle, monitor=concepts, prefix_cache=False, keep_alerts=1, token="t") as (server, app, client):
        first, second = (chat(client, TURNS, max_tokens=1, temperature=0) for _ in range(2))
        assert alerts_in(first) == alerts_in(second) != []
        assert app.monitor.prefixes is None
        assert [server.get(path).status_code for path in ("/v1/lens/alerts", "/v1/lens/alerts/2")] == [401, 401]
        assert json.loads(server.get("/v1/lens/alerts", headers={"Authorization": "Bearer t"}).text)[0]["number"] == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('action = "halt"', "concept 'bad': action must be"),
        ("treshold = 4", "concept 'bad': unknown key 'treshold'"),
        ("sites = 40", "concept 'bad': in sites, no site 'block.040.post'"),
        ('roles = ["Assistant"]', "concept 'bad': roles has 'Assistant'"),
    ],
)
def test_a_wrong_file_is_refused_at_start_up_with_the_concept_and_the_key(bundle, tmp_path, line, cause):
    path = written(tmp_path, f'[good]\nterms = ["a"]\n[bad]\nterms = ["b"]\n{line}')
    with pytest.raises(LensportError) as refused:
        lensport.create_app(bundle, monitor=str(path))
    assert str(refused.value).startswith(f"{path}, {cause}")


def test_keeping_alerts_needs_a_monitor(bundle):
    assert "--monitor" in refusal("serve", bundle, "--port", 0, "--keep-alerts", 3)
