"""Run `lensport` as a user does: in this process where that is quicker, or as a real server on a socket."""

import contextlib
import functools
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

import msgspec

from benchmarks import serving as processes
from lensport.cli import main
from tests.support.protocol import valid_messages

QUICK_FIT = ("--prompts", 2, "--max-seq-len", 14, "--skip-first", 3)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def attempt(*args):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["lensport", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("main() returned without exiting")


def lensport(*args):
    outcome = attempt(*args)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*args):
    """The one line with which a command fails."""
    outcome = attempt(*args)
    assert outcome.status != 0, outcome.out
    (line,) = [line for line in outcome.err.splitlines() if line.startswith("lensport: ")]
    assert outcome.err.endswith(line + "\n")
    return line


def messages_of(lens, /, prompt=None, **request):
    return msgspec.to_builtins(list(lens.analyze(prompt, **request)))


class Server(processes.Server):
    def analyze(self, **request):
        return valid_messages(self.post(json.dumps(request)).content)


serving = functools.partial(processes.serving, kind=Server)
wait_until = processes.wait_until
