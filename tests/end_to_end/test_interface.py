"""Every name, call, flag and route that a release had still works."""

import itertools
import json
from pathlib import Path

import pytest

from tests.support.interface import current_interface

RELEASES = Path(__file__).parents[1] / "fixtures/interfaces"
# A parameter whose place now goes to another name, which takes the same values. `test_analysis.py` passes both.
MOVED = {"lensport.Analysis": {"lines": "messages"}}
# The format's number rises with the format. The other two have had their present defaults since the second release.
NEW_DEFAULTS = {
    "lensport_schemas.manifest.Build": "format_version",
    "lensport_schemas.manifest.ChatInfo": "thinking_mode",
    "lensport_schemas.recipe.Recipe": "add_bos",
}


def breaks(old, new, moved):
    """Why some call that fitted the parameters `old` would not fit `new`, or would mean something else."""
    old_places, new_places = (
        [each.partition("=")[0] for each in itertools.takewhile(lambda each: each[0] != "*", written)]
        for written in (old, new)
    )
    before, now = (
        {name: default for name, _, default in (each.partition("=") for each in written) if name != "*"}
        for written in (old, new)
    )
    for place, name in enumerate(old_places):
        if new_places[place : place + 1] not in ([name], [moved.get(name)]):
            yield f"{name} has lost its place"
    for name, default in before.items():
        if name not in now and "**" not in now:
            yield f"{name} is gone"
        elif default and now.get(name, default) != default:
            yield f"the default of {name} is no longer {default}"
    yield from (f"{name} is new and required" for name in now if not now[name] and name not in (*before, "**"))


@pytest.fixture(scope="module")
def current():
    return current_interface()


@pytest.mark.parametrize("release", ["release-1.json", "release-2.json"])
def test_a_program_written_for_a_release_still_runs(release, current):
    problems = []
    for name, old in json.loads((RELEASES / release).read_text()).items():
        found = breaks(old, current[name], MOVED.get(name, {})) if name in current else ["it is gone"]
        problems += [
            f"{name}: {problem}" for problem in found if f"default of {NEW_DEFAULTS.get(name)} " not in problem
        ]
    assert problems == []


@pytest.mark.parametrize(
    ("new", "problems"),
    [
        (["a", "b=1", "more=0", "*", "c=None", "d=2"], 0),
        (["a", "b=1", "*", "**"], 0),
        (["b=1", "a", "*", "c=None"], 2),
        (["a", "*", "b=1", "c=None"], 1),
        (["a", "b=2", "*", "c=None"], 1),
        (["a", "b=1", "*", "c"], 1),
        (["a", "b=1"], 1),
        (["a", "b=1", "*", "c=None", "d"], 1),
    ],
)
def test_each_kind_of_break_is_found(new, problems):
    assert len(list(breaks(["a", "b=1", "*", "c=None"], new, {}))) == problems
