"""Results as text and with named axes, and the activations of many inputs."""

import asyncio
import itertools
import sys
import threading

import numpy as np
import pytest

import lensport
from lensport.client import many
from tests.support import commands
from tests.support.bundles import engine_of
from tests.support.hosting import Gate

IDS = [70, 80, 90, 100]


def test_a_grids_text_is_the_terminals_table(server, lens, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    printed = commands.lensport("analyze", server.url, "a [b]\x1b", "-n", 1, "--pin", " q", "--concept", "ab").out
    grid = lens.analyze("a [b]\x1b", max_new_tokens=1, pinned_token_ids=[lens.token_id(" q")], concepts="ab").collect()
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = grid.to_text()
    expected = printed.replace(", shaded by probability", "").rstrip()
    assert [line.split() for line in text.splitlines()] == [line.split() for line in expected.splitlines()]
    assert "\x1b" not in text and "rank of ' q'" in text


def test_a_narrow_text_says_which_sites_it_leaves_out(lens):
    grid = lens.analyze("ab", max_new_tokens=0, modes="logit").collect()
    text = grid.to_text(width=50)
    assert max(map(len, text.splitlines())) <= 50
    assert "2 of 3 sites" in text and "block.001" not in text
    with pytest.raises(lensport.LensportError, match="at least 28"):
        grid.to_text(width=0)


def test_each_label_of_a_grids_dataset_leads_to_its_own_number(lens, oracle):
    fields = {"max_new_tokens": 0, "top_k": 2, "logprobs": True, "probes": np.eye(32)[:2], "read_positions": [1, 3]}
    q, z = lens.token_id(" q"), lens.token_id("z")
    grid = lens.analyze(input_token_ids=IDS, sites=[1, 0], pinned_token_ids=[" q", z], **fields).collect()
    found, residuals = grid.to_xarray(), oracle.residuals(IDS)
    assert found.position.values.tolist() == [1, 3] and found.token_id.values.tolist() == [80, 100]
    assert found.pin_id.values.tolist() == [q, z] and found.attrs["bundle_digest"] == grid.meta.bundle_digest
    for position, site, mode in itertools.product((1, 3), (0, 1), ("jacobian", "logit")):
        logits = np.array(oracle.logits(f"block.00{site}.post", mode, residuals))[position]
        cell = found.sel(position=position, site=site, mode=mode)
        np.testing.assert_allclose(cell.pinned_logits.sel(pin=["z", " q"]), logits[[z, q]], atol=1e-4)
        np.testing.assert_allclose(cell.pinned_ranks.sel(pin="z"), (logits >= logits[z]).sum(), atol=1)
        np.testing.assert_allclose(cell.pinned_logprobs, logits[[q, z]] - np.logaddexp.reduce(logits), atol=0.01)
        np.testing.assert_allclose(cell.probes, residuals[site][position][:2], atol=1e-4)
        assert cell.top_ids.sel(rank=1) == logits.argmax()
        assert cell.top_texts.sel(rank=1) == lens.tokenize(input_token_ids=[logits.argmax()])[0].text


def test_a_pin_that_was_given_as_an_id_is_known_by_its_text(lens):
    grid = lens.analyze("12", max_new_tokens=0, top_k=1, pinned_token_ids=[7, lens.token_id(" q")]).collect()
    assert lens.token_id(" q") not in grid.top_ids
    assert grid.svg(pin=" q") == grid.svg(pin=1)
    assert grid.to_arrow()["text"][2].as_py() == " q"


def test_a_dataset_has_only_what_was_asked_for(lens):
    scored = lens.analyze("ab", max_new_tokens=1, sites=[], concepts={"mine": "ab"}, concept_sites=[2, 0]).collect()
    found = scored.to_xarray()
    assert list(found) == ["concepts"] and found.generated.values.tolist()[-2:] == [False, True]
    assert found.concepts.sel(concept_site=0, concept="mine")[-1] == np.float32(scored.tokens[-1].concepts[1].scores[0])
    assert list(lens.analyze("a", max_new_tokens=0).collect().to_xarray()) == ["top_texts", "top_ids", "top_logits"]
    assert not lens.analyze("a", max_new_tokens=0, sites=[], pinned_token_ids=[7]).collect().to_xarray()


def test_without_xarray_the_message_names_the_extra(lens, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(lensport.LensportError, match=r"lensport\[notebook\]"):
        lens.activations("a").to_xarray()


@pytest.mark.parametrize("client", ["local", "remote", "async"])
def test_many_inputs_activations_come_in_order(client, lens, server, oracle):
    inputs = [{"input_token_ids": IDS[:length]} for length in (4, 1, 3, 2)]
    fields = {"sites": reversed(range(2)), "read_from": -1}

    async def asynchronously():
        async with lensport.open_async(server.url) as opened:
            return [each async for each in opened.activations_many(inputs, **fields)]

    with lensport.open(server.url) as remote:
        opened = {"local": lens, "remote": remote}.get(client)
        found = list(opened.activations_many(inputs, **fields)) if opened else asyncio.run(asynchronously())
    residuals = oracle.residuals(IDS)
    for each, position in zip(found, (3, 0, 2, 1), strict=True):
        own = each.to_xarray().residuals.sel(position=position, site=[0, 1])
        np.testing.assert_allclose(own, [residuals[site][position] for site in (0, 1)], atol=1e-4)


def test_an_iterator_among_the_fields_serves_every_input(lens):
    grids = lens.analyze_many(["a", "b"], max_new_tokens=0, sites=reversed(range(2)), pinned_token_ids=iter([7]))
    assert [grid.pinned_ranks.shape for grid in grids] == [(1, 2, 2, 1)] * 2


def test_many_activations_share_steps(bundle):
    with lensport.open(bundle) as lens:
        gate = Gate(engine_of(lens))
        found = []
        reader = threading.Thread(target=found.extend, args=(lens.activations_many(["ab"] * 6),))
        reader.start()
        commands.wait_until(lambda: len(engine_of(lens)._jobs) == 6)
        gate.open()
        reader.join()
    assert len(found) == 6 and max(gate.batches) >= 3


@pytest.mark.parametrize(("inputs_that_fit", "taken"), [(0.5, 2), (3, 4)])
def test_many_activations_are_computed_only_so_far_ahead(inputs_that_fit, taken, lens, monkeypatch):
    one = lens.activations(input_token_ids=IDS)
    monkeypatch.setattr(
        many, "_BYTES_AHEAD", (inputs_that_fit + 0.01) * (one.residuals.nbytes + one.projections.nbytes)
    )
    numbers = itertools.count()
    next(lens.activations_many({"input_token_ids": IDS} for _ in numbers))
    assert next(numbers) == taken


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"text": "a"}, "input 1 has the key 'text'"), ({"prompt": "a", "sites": 1.5}, "a site is"), (None, "input 1 is")],
)
def test_a_bad_input_is_named_after_the_answers_before_it(bad, cause, lens):
    found = lens.activations_many(["a", bad])
    assert next(found).positions.tolist() == [0]
    with pytest.raises(lensport.LensportError, match=cause):
        next(found)
    with pytest.raises(lensport.LensportError, match="for one prompt, use activations"):
        lens.activations_many("a")
