"""Text from other people's files stays text in a model card."""

from pathlib import Path

import msgspec
import pytest
from markdown_it import MarkdownIt

from lensport.bundle.folder import read_manifest
from lensport_exporter.bundle.card import model_card
from lensport_schemas.reports import Validation

FOLDER = Path(__file__).parents[1] / "fixtures/bundle-format-2"


@pytest.mark.parametrize(
    "name",
    ["x\n\n# Heading\r\n<img src=x> [link](elsewhere)", "`a` *b* _c_ __d__ ~~e~~ f_g \\ &amp; | <http://a.example>"],
)
def test_a_models_name_is_shown_as_it_is(name):
    manifest, _ = read_manifest(FOLDER)
    manifest = msgspec.structs.replace(manifest, model=msgspec.structs.replace(manifest.model, repo_id=name))
    report = msgspec.json.decode((FOLDER / "validation.json").read_bytes(), type=Validation)
    report = msgspec.structs.replace(report, known_limitations=[f"The lens names {name}"])
    body = model_card(manifest, report, None).split("---\n\n", 1)[1]
    lines = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(body) if token.children]
    for line, start in ((lines[0], "Jacobian lens for"), (lines[-1], "The lens names")):
        assert [(part.type, part.content) for part in line] == [("text", " ".join([start, *name.split()]))]
    assert {part.type for line in lines for part in line} == {"text", "code_inline", "softbreak"}
