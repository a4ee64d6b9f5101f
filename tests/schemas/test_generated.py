"""The committed JSON Schemas are the types' own, and a bundle's files follow them."""

import json

import pytest

from lensport_schemas.generate import FOLDER, schema_files
from tests.support.protocol import validator_of


def test_the_committed_schemas_are_current():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == schema_files(), "run `make schemas`"


@pytest.mark.parametrize(
    ("schema", "file"),
    [
        ("manifest", "lens-manifest.json"),
        ("fit-report", "fit-report.json"),
        ("validation", "validation.json"),
        ("golden", "fixtures/golden.json"),
    ],
)
def test_a_bundles_files_follow_their_schemas(schema, file, bundle):
    assert validator_of(schema).is_valid(json.loads((bundle / file).read_text()))
    assert not validator_of(schema).is_valid({})
