"""Slow work says where it is, and quick work says nothing."""

from types import SimpleNamespace

from lensport.progress import stage_notes


def test_stages_are_named_only_once_the_work_proves_slow(monkeypatch, capsys):
    monkeypatch.setattr("lensport.progress.time", SimpleNamespace(monotonic=iter([100, 102, 195]).__next__))
    stage = stage_notes("Validating")
    stage("the first")
    stage("the second")
    assert capsys.readouterr().err == "Validating, 0:01:35 in: the second\n"
