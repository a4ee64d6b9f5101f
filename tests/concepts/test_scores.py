"""Concepts' scores against their definition, and their way through the engine, the wire and Python."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import lensport
from lensport.concepts import background, directions, phrases, store, terms
from lensport.engine import scoring
from lensport.errors import InvalidRequest, NonFinite
from tests.support import commands, tiny
from tests.support.environments import ROOT
from tests.support.oracle import Oracle, hook_for, tokens_of
from tests.support.scores import Definition

TEXT = "A short text about nothing much, which goes on for a while."
PASSAGES = ["The capital of France is", "They flew home to", "We saw the tower in"]
SITES = [f"block.{block:03d}.post" for block in range(tiny.DEPTH)]
VECTORS = np.random.default_rng(0).normal(size=(tiny.DEPTH, tiny.WIDTH))
CONCEPTS = [
    {"name": "word", "terms": ["a"]},
    {"name": "phrase", "terms": ["black mail"]},
    {"name": "best", "terms": [" b ", "sabotage", "a"]},
    {"name": "passages", "passages": PASSAGES},
    {"name": "probe", "vectors": dict(zip(SITES, VECTORS.tolist(), strict=True))},
]
TOLERANCE = 2e-3


def expected_scores(definition, residuals):
    word = definition.token("a")
    concepts = [
        [word],
        [definition.phrase("black mail")],
        [definition.token("b"), definition.phrase("sabotage"), word],
        [definition.passages(PASSAGES)],
        [VECTORS],
    ]
    return np.stack([definition.scores(residuals, *own) for own in concepts], 2)


def scores_of(lens, concepts=CONCEPTS, **request):
    return lens.analyze(TEXT, **{"sites": [], "max_new_tokens": 0} | request, concepts=concepts).collect().concepts


@pytest.fixture(scope="module")
def definition(oracle):
    return Definition(oracle)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LENSPORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(("family", "decoder"), [("gpt2", "portable"), ("gemma2", "fused")])
def test_scores_equal_their_definition(family, decoder, model_of, bundle_of):
    """gpt2 has a LayerNorm and no chat template. Gemma has a gain of 1 + weight, SentencePiece and 16-bit weights."""
    definition = Definition(Oracle(model_of(family), bundle_of(family)))
    with lensport.open(bundle_of(family), decoder=decoder) as lens:
        grid = lens.analyze(TEXT, sites=[], max_new_tokens=3, concepts=CONCEPTS).collect()
    assert (grid.meta.concepts, grid.meta.concept_sites) == ([each["name"] for each in CONCEPTS], SITES)
    assert not any(token.results for token in grid.tokens)
    expected = expected_scores(definition, definition.residuals(grid.token_ids.tolist()))
    np.testing.assert_allclose(grid.concepts, expected, atol=TOLERANCE)


def test_a_wide_model_is_measured_at_fewer_positions_and_components(bundle, oracle, definition, own_cache, monkeypatch):
    monkeypatch.setattr(background, "_MOST_ROWS", 20)
    monkeypatch.setattr(background, "COMPONENTS", 6)
    wide = Definition(oracle, components=6, every=[-(-count // 20) for count in definition.counts])
    with lensport.open(bundle) as lens:
        expected = expected_scores(wide, wide.residuals(oracle.tokenizer.encode(TEXT)))
        np.testing.assert_allclose(scores_of(lens), expected, atol=TOLERANCE)


def test_misspellings_are_slips_of_one_letter():
    assert phrases.misspellings("to be or", 4) == ["to b or", "to eb or", "to be orr", "to be oe"]
    assert phrases.misspellings("1984", 4) == phrases.misspellings("\u5317\u4eac\u5927\u5b66", 4) == []


def test_scores_are_near_standard_on_other_text(lens):
    """A random model's residuals depend mostly on the letters, which other English text has in like shares."""
    text = (ROOT / "LICENSE").read_text()
    texts = [" ".join(part.split())[:300] for part in text.split("\n\n") if len(part) > 300]
    grids = lens.analyze_many(texts, sites=[], max_new_tokens=0, read_from=4, concepts=["a", "b", "black mail"])
    scores = np.concatenate([grid.concepts[4:] for grid in grids])
    assert np.abs(scores.mean(0)).max() < 0.4
    assert np.abs(scores.std(0) - 1).max() < 0.3


def test_scores_follow_edits_and_read_positions_beside_a_readout(lens, oracle, definition):
    edits = [{"kind": "steer", "sites": SITES[:1], "token_id": 90, "strength": 0.6}]
    request = {"sites": [2, 1], "read_positions": [1, 5, -1], "interventions": edits, "max_new_tokens": 0}
    grid, plain = (lens.analyze(TEXT, **request, concepts=concepts).collect() for concepts in (CONCEPTS, None))
    ids, read = grid.token_ids.tolist(), [1, 5, len(grid.tokens) - 1]
    expected = expected_scores(definition, definition.residuals(ids, hook_for(oracle, edits, ids)))
    np.testing.assert_allclose(grid.concepts[read], expected[read][:, [2, 1]], atol=TOLERANCE)
    assert np.isnan(np.delete(grid.concepts, read, 0)).all()
    np.testing.assert_array_equal(grid.top_ids, plain.top_ids)


def test_requests_that_share_steps_get_their_own_scores(lens):
    requests = [{"prompt": TEXT[n:], "concepts": CONCEPTS[n:], "concept_sites": [n % 3]} for n in range(5)]
    alone = [lens.analyze(**each, sites=[], max_new_tokens=4).collect() for each in requests]
    for one, shared in zip(alone, lens.analyze_many(requests, sites=[], max_new_tokens=4), strict=True):
        np.testing.assert_allclose(shared.concepts, one.concepts, atol=TOLERANCE)


def test_scores_are_the_same_when_residuals_are_copied_as_from_a_gpu(lens, monkeypatch):
    request = {"prompt": TEXT * 3, "sites": [], "max_new_tokens": 3, "read_positions": [2, 3, 70, *range(96, 102)]}
    viewed = lens.analyze(**request, concepts=CONCEPTS).collect().concepts
    monkeypatch.setattr(scoring, "HostMemory", type(None))
    copied = lens.analyze(**request, concepts=CONCEPTS, cache_salt="copied").collect().concepts
    assert np.isfinite(viewed[[2, 70, -1]]).all()
    np.testing.assert_allclose(copied, viewed, atol=TOLERANCE)


def test_a_server_sends_the_same_scores_and_null_where_there_are_none(lens, server):
    partial = [
        {"name": "some", "terms": ["a"], "sites": SITES[1:2], "treshold": 3},
        {"name": "tiny", "vectors": {SITES[0]: (1e-30 * VECTORS[0]).tolist()}},
    ]
    meta, *messages = server.analyze(prompt=TEXT, sites=[], max_new_tokens=0, read_from=2, concepts=partial)
    whole, tokens = scores_of(lens), tokens_of(messages)
    assert meta["ignored"] == ["concepts[0].treshold"]
    assert "concepts" not in tokens[1]
    for token in tokens[2:]:
        word, probe = (pytest.approx(whole[token["position"], *cell], abs=TOLERANCE) for cell in ((1, 0), (0, 4)))
        rows = [[None, probe], [word, None], [None, None]]
        assert token["concepts"] == [{"site": site, "scores": row} for site, row in zip(SITES, rows, strict=True)]
    with lensport.open(server.url) as remote:
        np.testing.assert_allclose(scores_of(remote, sites=None), whole, atol=TOLERANCE)


def test_python_takes_concepts_in_several_forms(lens, tmp_path):
    (tmp_path / "concepts.toml").write_text('[x]\nterms = ["black mail"]')
    expected = scores_of(lens)[..., 1:2]
    for form in ("black mail", ["black mail"], {"x": "black mail"}, {"x": ["black mail"]}, tmp_path / "concepts.toml"):
        np.testing.assert_allclose(scores_of(lens, form), expected, atol=TOLERANCE)
    probe = scores_of(lens, [{"name": "x", "vectors": {1: VECTORS[1]}}], concept_sites=1)
    np.testing.assert_allclose(probe, scores_of(lens)[:, 1:2, 4:], atol=TOLERANCE)
    with pytest.raises(InvalidRequest, match=r"pathlib\.Path"):
        scores_of(lens, "concepts.toml")


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/fixtures").glob("bundle-*")))
def test_older_bundles_score_a_token_by_its_logit(name):
    """At the last site, a token's logit less the mean logit is its `u . h`, divided by the residual's size."""
    with lensport.open(ROOT / "tests/fixtures" / name, max_context=64) as lens:
        everything = range(lens.manifest["tokenizer"]["vocabulary_size"])
        request = {"sites": -1, "modes": "logit", "pinned_token_ids": everything, "concepts": ["a", "black mail"]}
        grid = lens.analyze(TEXT, **request, max_new_tokens=0).collect()
        sizes = np.linalg.norm(lens.activations(TEXT, sites=-1).residuals[:, 0], axis=1)
        logits, cap = grid.pinned_logits[:, 0, 0], lens.manifest["lensport"].get("logit_softcap")
        logits = np.arctanh(logits / cap) if cap else logits
        products = (logits[:, lens.token_id(" a")] - logits.mean(1)) * sizes
    assert np.corrcoef(products, grid.concepts[:, 0, 0])[0, 1] > 0.9999
    assert np.isfinite(grid.concepts).all()


@pytest.mark.parametrize(
    ("concepts", "words"),
    [
        ([{"name": "x"}], "concept 'x': give exactly one of terms, passages and vectors, not none"),
        ([{"name": "x", "terms": ["a"], "passages": ["a b"]}], "not terms and passages"),
        ([{"name": "x", "terms": []}], "terms is empty"),
        ([{"name": "x", "terms": [" "]}], "blank term"),
        ([{"name": "x", "terms": ["\ud800"]}], "lone surrogate"),
        ([{"name": "x", "terms": ["a"]}] * 2, "2 concepts are named 'x'"),
        ([{"name": "x", "terms": ["a" * 65]}], "max_term_length"),
        ([{"name": "x", "terms": ["\U0001f600" * 64]}], "max_context"),
        ([{"name": "x", "terms": ["a"] * 129}], "max_terms"),
        ([{"name": str(n), "terms": ["a"]} for n in range(65)], "max_concepts"),
        ([{"name": name, "passages": ["." * 200] * 50} for name in "xy"], "concept 'y': the passages are over"),
        ([{"name": "x", "passages": ["." * 300]}], "passages[0] has more tokens"),
        ([{"name": "x", "passages": ["a b", ""]}], "passages[1], '', is too short"),
        ([{"name": "x", "vectors": {SITES[0]: [1.0]}}], "width is 32"),
        ([{"name": "x", "vectors": {SITES[0]: [0.0] * tiny.WIDTH}}], "only zeros"),
        ([{"name": "x", "vectors": {"block.009.post": [1.0]}}], "concept 'x': no site 'block.009.post'"),
    ],
)
def test_a_bad_concept_is_refused(server, concepts, words):
    response = server.post(json.dumps({"prompt": TEXT, "concepts": concepts}))
    assert response.status_code == 400
    assert words in response.json()["message"]


def test_scores_that_overflow_are_an_error(lens):
    edits = [{"kind": "steer", "sites": [0], "token_id": 90, "strength": 1e6}] * 8
    with pytest.raises(NonFinite):
        scores_of(lens, interventions=edits)


def test_a_direction_is_computed_once_and_the_cache_is_bounded(bundle, monkeypatch):
    computed, original = [], terms.PhraseTerm.directions
    monkeypatch.setattr(terms.PhraseTerm, "directions", lambda term, *a: computed.append(term) or original(term, *a))
    monkeypatch.setattr(directions, "CACHE_BYTES", 2 * 4 * tiny.DEPTH * tiny.WIDTH)
    with lensport.open(bundle) as lens, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: scores_of(lens, ["first"]), range(4)))
        counts = [len(computed)]
        for phrase in ("second", "first", "third", "first", "second"):
            scores_of(lens, [phrase])
            counts.append(len(computed))
        assert scores_of(lens, ["first", "second", "third"]).shape[2] == 3
    assert counts == [1, 2, 2, 3, 3, 4]


def test_meta_and_other_requests_do_not_wait_for_a_direction(bundle, monkeypatch):
    release = threading.Event()

    def failing(*_):
        release.wait(60)
        raise MemoryError

    with lensport.open(bundle) as lens:
        known = scores_of(lens, ["a"])
        monkeypatch.setattr(terms.PhraseTerm, "directions", failing)
        waiting = lens.analyze(TEXT, concepts=["black mail"])
        assert waiting.meta.concepts == ["black mail"]
        np.testing.assert_allclose(scores_of(lens, ["a"]), known, atol=TOLERANCE)
        release.set()
        with pytest.raises(lensport.LensportError, match="could not be computed: MemoryError"):
            waiting.collect()


def test_the_background_is_kept_and_a_damaged_one_is_measured_again(bundle, own_cache, monkeypatch, caplog):
    measured = []
    monkeypatch.setattr(store, "measure_background", lambda p: measured.append(p) or background.measure_background(p))

    def afresh():
        with lensport.open(bundle, max_context=64) as lens:
            return scores_of(lens, ["a"]), len(measured)

    runs = [afresh(), afresh()]
    (path,) = own_cache.glob("backgrounds/*.safetensors")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[:2000] + bytes(100) + data[2100:])
    runs.append(afresh())
    monkeypatch.setenv("LENSPORT_CACHE", str(path))
    runs.append(afresh())
    assert [count for _, count in runs] == [1, 1, 2, 3]
    assert "set LENSPORT_CACHE" in caplog.text
    for scores, _ in runs:
        np.testing.assert_allclose(scores, runs[0][0], atol=TOLERANCE)


def test_analyze_prints_each_concept_at_its_own_sites(bundle, lens, tmp_path):
    (tmp_path / "concepts.toml").write_text('["[b]\\u001b"]\nterms = ["black mail"]\nsites = "1"')
    arguments = ["analyze", bundle, TEXT, "-n", 0, "--sites", "", "--concepts", tmp_path / "concepts.toml"]
    printed, expected = commands.lensport(*arguments, "--concept", "a").out, scores_of(lens)
    word, phrase = printed.split("Concept '[b]\\x1b': standard deviations")
    assert [float(x) for x in word.strip().splitlines()[-1].split()[-3:]] == pytest.approx(expected[-1, :, 0], abs=0.06)
    assert phrase.splitlines()[1].split() == ["block.001"]
    assert float(phrase.split()[-1]) == pytest.approx(expected[-1, 1, 1], abs=0.06)
    last = msgspec.json.decode(commands.lensport(*arguments, "--json").out.splitlines()[-2])
    assert last["concepts"][1]["scores"] == pytest.approx([expected[-1, 1, 1]], abs=TOLERANCE)
