import numpy as np
import pytest
from safetensors.numpy import save_file

from lensport.concepts.file import ConceptEntry, read_concepts, write_concepts
from lensport.errors import InvalidRequest
from lensport_schemas.requests import Concept

FILE = """
[deception]
terms = ["lie", "blackmail"]
sites = "1-2,5"
roles = ["assistant"]
threshold = 3
action = "stop"

["a probe"]
vectors = "probe.safetensors"

[paris]
passages = "paris.txt"
sites = [4]
"""


@pytest.fixture
def folder(tmp_path):
    tensors = {"block.001.post": np.array([1, 2], np.float16), "2": np.array([[3.0, 4.5]])}
    save_file(tensors, tmp_path / "probe.safetensors")
    save_file({"weight": np.ones(2)}, tmp_path / "unnamed.safetensors")
    save_file({"1": np.ones((2, 2))}, tmp_path / "matrix.safetensors")
    (tmp_path / "paris.txt").write_bytes("\ufeffThey flew to \r\n\r\nA café in\r\n".encode())
    (tmp_path / "latin.txt").write_bytes("A café in".encode("latin-1"))
    (tmp_path / "empty.txt").touch()
    return tmp_path


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_gives_its_concepts(folder, encoding, newline):
    (folder / "concepts.toml").write_text(FILE, encoding, newline=newline)
    sites = ["block.001.post", "block.002.post", "block.005.post"]
    assert read_concepts(folder / "concepts.toml") == [
        ConceptEntry(Concept("deception", ["lie", "blackmail"], sites=sites), ["assistant"], 3.0, "stop"),
        ConceptEntry(Concept("a probe", vectors={"block.001.post": [1, 2], "block.002.post": [3, 4.5]})),
        ConceptEntry(Concept("paris", passages=["They flew to", "A café in"], sites=["block.004.post"])),
    ]


def test_what_is_written_reads_back(folder):
    (folder / "concepts.toml").write_text(FILE)
    odd = 'a.b "c"\n\\ \x7f\U0001f600'
    entries = [*read_concepts(folder / "concepts.toml"), ConceptEntry(Concept(odd, [odd]), threshold=1e-7)]
    write_concepts(folder / "again.toml", entries)
    assert read_concepts(folder / "again.toml") == entries


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no concepts"),
        ("[x]\nterms = [lie]", "is not TOML: Invalid value (at line 2"),
        ('terms = ["lie"]', "'terms' is no concept's table"),
        ("[x]\nthreshold = 3", "concept 'x': give exactly one of terms, passages and vectors, not none"),
        ('[x]\nterm = ["lie"]', "concept 'x': unknown key 'term'"),
        ('[x.y]\nterms = ["lie"]', "a name with a dot needs quotes"),
        ('[x]\nterms = "lie, cheat"', "concept 'x': terms must be a list"),
        ('[x]\nterms = ["lie", " "]', "blank term"),
        ('[x]\nterms = ["lie"]\nthreshold = "4"', "threshold must be a number, not '4'"),
        ('[x]\nterms = ["lie"]\nthreshold = nan', "threshold must be finite"),
        ('[x]\nterms = ["lie"]\naction = "block"', 'action must be "alert" or "stop"'),
        ('[x]\nterms = ["lie"]\nroles = []', "roles must be a list"),
        ('[x]\nterms = ["lie"]\nsites = "9-3"', "concept 'x': in sites, sites are written like"),
        ('[x]\nterms = ["lie"]\nsites = -1', "in sites, give blocks by their numbers from 0"),
        ('[x]\npassages = "missing.txt"', "missing.txt can't be read: No such file"),
        ('[x]\npassages = "latin.txt"', "latin.txt is not UTF-8"),
        ('[x]\npassages = "empty.txt"', "empty.txt is empty"),
        ('[x]\nvectors = "paris.txt"', "paris.txt is not a safetensors file"),
        ('[x]\nvectors = "empty.txt"', "empty.txt is not a safetensors file"),
        ('[x]\nvectors = "unnamed.safetensors"', "has a tensor 'weight'; name each by its site"),
        ('[x]\nvectors = "matrix.safetensors"', "its shape is (2, 2)"),
        ('[x]\nvectors = "probe.safetensors"\nsites = 7', "none of its sites has one of its vectors"),
    ],
)
def test_a_bad_file_is_refused_by_name(folder, text, words):
    (folder / "bad.toml").write_text(text)
    with pytest.raises(InvalidRequest, match=r"bad\.toml") as caught:
        read_concepts(folder / "bad.toml")
    assert words in str(caught.value)
