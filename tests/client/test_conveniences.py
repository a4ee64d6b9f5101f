"""Python and the command line as people write them."""

import asyncio
import itertools
import json
from importlib import metadata
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import lensport
from tests.support import commands
from tests.support.bundles import engine_of
from tests.support.commands import QUICK_FIT, messages_of, refusal, wait_until
from tests.support.hosting import Gate


def test_sites_may_be_numbers_and_tokens_text(lens):
    q, z = lens.token_id(" q"), lens.token_id("z")
    swap = {"kind": "swap", "sites": lens.sites[:2], "token_id": q, "with_token_id": z}
    strict = messages_of(
        lens, "Text", max_new_tokens=2, sites=lens.sites[1:], pinned_token_ids=[q, z], interventions=[swap]
    )
    for sites, edited in ((range(1, 3), "0-1"), ("1-2", [0, 1]), ([np.int64(1), -1], range(2))):
        loose = swap | {"sites": edited, "token_id": " q", "with_token_id": b"z"}
        assert (
            messages_of(lens, "Text", max_new_tokens=2, sites=sites, pinned_token_ids=[" q", z], interventions=[loose])
            == strict
        )
    for sites in (9, -9, 1.5, True):
        with pytest.raises(lensport.LensportError, match="site"):
            lens.analyze("Text", sites=sites)


@pytest.mark.parametrize("sites", ["2,0-1", [2, 0, 1], ["2", "0-1"], np.array([2, 0, 1]), torch.tensor([-1, 0, 1])])
def test_sites_keep_the_order_in_which_they_were_written(sites, lens):
    assert lens.activations("a", sites=sites).sites == ["block.002.post", "block.000.post", "block.001.post"]


@pytest.mark.parametrize("scalar", [int, np.int64, np.array, torch.tensor])
def test_one_site_or_pin_may_be_any_librarys_scalar(scalar, lens):
    grid = lens.analyze("a", max_new_tokens=0, sites=scalar(1), pinned_token_ids=scalar(7)).collect()
    assert (grid.meta.sites, [pin.id for pin in grid.tokens[0].results[0].pinned]) == (["block.001.post"], [7])
    np.testing.assert_array_equal(lens.direction(scalar(7), scalar(1)), lens.direction(7, 1))


def test_analyze_many_takes_a_column_and_refuses_a_whole_table(lens):
    columns = {"text": ["ab", "c"]}
    for table in (pd.DataFrame(columns), pa.table(columns), columns):
        with pytest.raises(lensport.LensportError, match="give one column"):
            lens.analyze_many(table)
        grids = lens.analyze_many(table["text"], max_new_tokens=0)
        assert ["".join(token.text for token in grid.tokens) for grid in grids] == ["ab", "c"]
    for bad, cause in (({"text": "a"}, "input 1 has the key 'text'"), (float("nan"), "input 1 is nan")):
        with pytest.raises(lensport.LensportError, match=cause):
            list(lens.analyze_many(["a", bad], max_new_tokens=0))


def test_decode_gives_pins_after_the_top_tokens(lens, oracle):
    residuals = oracle.residuals([70, 80, 90])
    vectors = lens.activations(input_token_ids=[70, 80, 90], sites=1).residuals[:, 0]
    decoded = lens.decode(vectors, 1, top_k=2, pinned_token_ids=[" q", lens.token_id("z")])
    for tokens, logits in zip(decoded, np.array(oracle.logits("block.001.post", "jacobian", residuals)), strict=True):
        assert [token.text for token in tokens[2:]] == [" q", "z"]
        np.testing.assert_allclose([token.logit for token in tokens], logits[[t.id for t in tokens]], atol=1e-4)
        np.testing.assert_allclose([t.rank for t in tokens], [(logits >= logits[t.id]).sum() for t in tokens], atol=1)
    with pytest.warns(UserWarning, match="no effect: probes"):
        lens.decode(vectors, 1, probes=vectors)


def test_a_cell_that_was_not_read_never_has_a_good_rank(lens):
    whole, part = (
        lens.analyze("1234", max_new_tokens=0, pinned_token_ids=[" q"], read_from=first).collect() for first in (0, 2)
    )
    assert part.was_read.tolist() == [False, False, True, True]
    assert (part.pinned_ranks <= part.meta.vocab_size).any(axis=(1, 2, 3)).tolist() == part.was_read.tolist()
    for ranks in (part.pinned_ranks, part.pinned_ranks.astype(np.int32), (part.pinned_ranks + 1) - 1):
        np.testing.assert_allclose(ranks.min(0), whole.pinned_ranks[2:].min(0), atol=1)
    assert (part.pinned_ranks + 1 > 0).all()


def test_a_figures_pin_may_be_named_by_its_text(lens):
    grid = lens.analyze("12", max_new_tokens=0, pinned_token_ids=["z", " q", lens.token_id("2")]).collect()
    figures = [grid.svg(pin=number) for number in range(3)]
    assert [grid.svg(pin=pin) for pin in (b"z", " q", "2")] == figures and len(set(figures)) == 3
    for pin in ("1", " France", 1.5, [0]):
        with pytest.raises(lensport.LensportError, match="no pin is known as"):
            grid.svg(pin=pin)


def test_analyze_many_keeps_order_shares_steps_and_takes_endless_input(bundle):
    inputs = ["One", [{"role": "user", "content": "Two"}], {"prompt": "Three", "max_new_tokens": 0}]
    with lensport.open(bundle) as lens:
        gate = Gate(engine_of(lens))
        gate.open()
        grids = list(itertools.islice(lens.analyze_many(itertools.cycle(inputs), max_new_tokens=20), 30))
        assert max(gate.batches) > 3
        alone = [
            lens.analyze(**fields).collect()
            for fields in (
                {"prompt": "One", "max_new_tokens": 20},
                {"chat": inputs[1], "max_new_tokens": 20},
                inputs[2],
            )
        ]
    assert [grid.token_ids.tolist() for grid in grids] == [grid.token_ids.tolist() for grid in alone] * 10


@pytest.mark.parametrize("remote", [False, True])
def test_the_async_client_gives_the_same(remote, bundle, server, lens):
    async def use():
        async with lensport.open_async(server.url if remote else bundle) as opened:
            grids = await asyncio.gather(*(opened.analyze(text, max_new_tokens=3).collect() for text in "ab"))
            grids += [grid async for grid in opened.analyze_many(["ab"], max_new_tokens=3)]
            async with opened.analyze("a", max_new_tokens=1) as stream:
                kinds = [type(message).__name__ async for message in stream]
            with pytest.raises(lensport.LensportError, match="no site"):
                await opened.analyze("a", sites=9)
            return grids, kinds, await opened.direction("a", 0)

    grids, kinds, direction = asyncio.run(use())
    assert [grid.completion for grid in grids] == [
        lens.analyze(text, max_new_tokens=3).collect().completion for text in ("a", "b", "ab")
    ]
    assert kinds == ["Meta", "Prompt", "Token", "Token", "Done"]
    np.testing.assert_array_equal(direction, lens.direction("a", 0))
    wait_until(lambda: server.metric("lensport_admitted") == 0)


def test_a_grid_as_arrays_as_arrow_and_as_a_figure(lens):
    fields = {"max_new_tokens": 0, "top_k": 2, "pinned_token_ids": ["a"], "logprobs": True, "probes": np.eye(32)[:2]}
    grid = lens.analyze("x<&\x1b>", read_from=1, **fields).collect()
    assert (grid.top_ids[0] == -1).all() and np.isnan(grid.probes[0]).all()
    np.testing.assert_allclose(grid.probes[1:], lens.activations("x<&\x1b>").residuals[1:, :, :2], atol=1e-5)
    table = grid.to_arrow().to_pydict()
    assert np.reshape(table["id"], (4, 3, 2, 3))[..., :2].tolist() == grid.top_ids[1:].tolist()
    assert np.array(table["rank"])[table["pinned"]].tolist() == grid.pinned_ranks[1:].ravel().tolist()
    texts = [element.text for element in ElementTree.fromstring(grid.svg(pin=0, mode="logit")).findall("{*}text")]
    assert texts[6::4] == ["1 <", "2 &", "3 \\x1b", "4 >"]
    assert texts[7:10] == [str(rank) for rank in grid.pinned_ranks[1, :, 1, 0]]


def test_export_and_fit_are_functions_with_the_commands_results(model, bundle, tmp_path):
    options = {name[2:].replace("-", "_"): value for name, value in zip(QUICK_FIT[::2], QUICK_FIT[1::2], strict=True)}
    lensport.fit(model, tmp_path / "lens", sites=np.arange(3), **options)
    assert (tmp_path / "lens/transports.safetensors").read_bytes() == (bundle / "transports.safetensors").read_bytes()
    with pytest.raises(lensport.LensportError, match="promts"):
        lensport.export(model, tmp_path / "out", promts=2)
    assert lensport.__version__ == metadata.version("lensport")


def test_the_terminal_edits_at_positions_shows_the_unedited_answer_and_hints(bundle, lens, tmp_path):
    steer = {
        "kind": "steer",
        "sites": [0, 1],
        "token_id": " q",
        "strength": 3,
        "positions": [len(lens.tokenize("Go ")) - 1],
    }
    edited, plain = (lens.analyze("Go ", max_new_tokens=1, interventions=each).collect() for each in ([steer], []))
    edit = ("--steer", " q", "--strength", 3, "--edit-sites", "0-1", "--edit-positions")
    outcome = commands.lensport(
        "analyze", bundle, "Go ", "-n", 1, *edit, -1, "--threads", 1, "--svg", tmp_path / "a.svg"
    )
    assert edited.completion != plain.completion
    assert outcome.out.endswith(f"Completion: {edited.completion}\nUnedited:   {plain.completion}\n")
    assert "ends in a space" in outcome.err and ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert (
        "no effect: interventions[0].positions[0]" in commands.lensport("analyze", bundle, "Go", "-n", 1, *edit, 50).err
    )


def test_a_transcript_file_is_read_as_a_chat(bundle, lens, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": chat}), "utf-8-sig")
    printed = commands.lensport(
        "analyze", bundle, "More", "--transcript", tmp_path / "chat.json", "-n", 0, "--json"
    ).out
    expected = lens.tokenize(chat=[*chat, {"role": "user", "content": "More"}])
    assert [token["id"] for token in json.loads(printed.splitlines()[1])["tokens"]] == [token.id for token in expected]


def test_inspect_help_and_completion(bundle, server, monkeypatch):
    printed = commands.lensport("inspect", bundle).out
    assert printed == commands.lensport("inspect", server.url).out
    assert (bundle / "lens-manifest.sha256").read_text()[:64] in printed and "blocks 0-2, of width 32" in printed
    assert "--concept" in commands.lensport("scan", "-h").out
    for name, value in (("_LENSPORT_COMPLETE", "complete_bash"), ("COMP_WORDS", "lensport sc"), ("COMP_CWORD", "1")):
        monkeypatch.setenv(name, value)
    assert commands.lensport().out.split() == ["scan"]


def test_push_uploads_the_checked_files_in_one_commit_and_spares_a_models_repository(scratch_bundle):
    (scratch_bundle / "notes.txt").write_text("not part of the bundle")
    with mock.patch.multiple(
        "huggingface_hub",
        autospec=True,
        create_repo=mock.DEFAULT,
        list_repo_files=mock.DEFAULT,
        create_commit=mock.DEFAULT,
    ) as hub:
        hub["list_repo_files"].return_value, hub["create_commit"].return_value.oid = [".gitattributes"], "c0ffee"
        assert commands.lensport("push", scratch_bundle, "owner/name").out == "owner/name@c0ffee\n"
        hub["list_repo_files"].return_value = ["model.safetensors"]
        assert "no bundle" in refusal("push", scratch_bundle, "owner/model")
        (scratch_bundle / "README.md").write_text("changed")
        assert "README.md" in refusal("push", scratch_bundle, "owner/name")
    ((_, operations),) = [call.args for call in hub["create_commit"].call_args_list]
    files = {path.relative_to(scratch_bundle).as_posix() for path in scratch_bundle.rglob("*.*")}
    assert {operation.path_in_repo for operation in operations} == files - {"notes.txt"}
