"""The example notebook runs, and its output shows what its text says."""

import json

import numpy as np
import pytest

from tests.support.environments import ROOT

CELLS = [
    cell for cell in json.loads((ROOT / "examples/louvre.ipynb").read_bytes())["cells"] if cell["cell_type"] == "code"
]
VRE, SPEAK = 6, 8


def test_it_is_saved_without_outputs():
    assert CELLS and not any(cell["outputs"] or cell["execution_count"] for cell in CELLS)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive", "error:these had no effect")
def test_its_output_shows_what_its_text_says(real_bundle_of, tmp_path, monkeypatch):
    for folder in ("artifacts", "examples"):
        (tmp_path / folder).mkdir()
    (tmp_path / "artifacts/smollm2-demo").symlink_to(real_bundle_of("HuggingFaceTB/SmolLM2-135M-Instruct"))
    monkeypatch.chdir(tmp_path / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in CELLS:
        exec("".join(cell["source"]), names)
    assert len(names["plt"].get_fignums()) == 3
    names["plt"].close("all")
    grid, ranks, tested, patched, split, head = map(names.get, ("grid", "ranks", "tested", "patched", "split", "head"))

    assert [grid.tokens[position].text for position in (VRE, SPEAK, -1)] == ["vre", " speak", " French"]
    top = grid.to_xarray().top_texts.sel(position=SPEAK, mode="jacobian", rank=1)
    assert top.site[top == " French"].values.tolist() == [23, 24]

    jacobian = ranks.sel(mode="jacobian")
    assert jacobian.min() > 1 and jacobian.position[jacobian.min("site") < 50].values.tolist() == [VRE, SPEAK]
    assert jacobian.sel(position=VRE).idxmin() == 23 and jacobian.sel(position=VRE, site=23) <= 10
    assert 1000 < ranks.sel(mode="logit", position=VRE, site=23) < 10_000

    assert tested.effect < -tested.unedited_value / 3 and abs(tested.effect) > 3 * abs(tested.control_effects).max()
    assert tested.edited_token.text == " French"

    before = np.arange(20, 26) < 23
    assert patched.shares[VRE, before].min() > 0.9 and patched.shares[VRE, ~before].max() < 0.2
    assert patched.shares[SPEAK, ~before].min() > 0.9 and patched.shares[SPEAK, before].max() < 0.2

    (attention,) = [part for part in split.parts if (part.kind, part.block) == ("attention", 23)]
    assert (head.block, head.head) == (23, 4) and head.value > attention.value / 2 > split.logit / 4
    assert head.attention[VRE] > 0.8 and {token.text for token in head.top[:2]} == {" French", " France"}
