"""An `Analysis` from lines or from messages, iterated, collected or both."""

import tempfile

import pytest

import lensport


@pytest.mark.parametrize("keyword", [False, True])
def test_an_analysis_is_made_from_lines_or_from_messages(keyword, server, lens):
    request = {"prompt": "ab", "max_new_tokens": 1}
    expected = list(lens.analyze(**request))
    lines = server.post('{"prompt": "ab", "max_new_tokens": 1}').content.splitlines(keepends=True)
    for name, items in (("lines", [b"\n", *lines]), ("messages", expected)):
        source = (item for item in items)
        analysis = lensport.Analysis(request, **{name: source}) if keyword else lensport.Analysis(request, source)
        assert list(analysis) == expected
    source = (line for line in lines)
    lensport.Analysis(request, lines=source).close()
    assert list(source) == []


def test_what_was_iterated_is_collected_too_and_never_written_to_a_file(lens, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    request = {"input_token_ids": [70] * 50, "max_new_tokens": 0, "top_k": 256, "logprobs": True}
    analysis = lens.analyze(**request)
    seen = [next(analysis) for _ in range(48)]
    grid = analysis.collect()
    assert [grid.meta, grid.prompt, *grid.tokens[:46]] == [seen[0], seen[1].tokens, *seen[2:]]
    assert [token.position for token in grid.tokens] == list(range(50))
