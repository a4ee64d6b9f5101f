"""Test any `blah-lens-http/1` server from outside. It asks only for what the published protocol has."""

import base64
import itertools
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from lensport.client.remote import Remote, split_lines
from lensport.errors import LensportError, brief, first_line
from lensport_schemas import routes
from lensport_schemas.messages import Done, Error, Health, Message, Meta, Prompt, PromptToken, Token, TopToken

# Most tokenizers split the emoji into tokens that are only part of a character.
_PROMPT = "The café \U0001f980 in Paris is"
_NEW_TOKENS = 3
_TOP_K = 5
_MANIFEST_KEYS = ("model", "execution", "sites", "lens")
# The same ids may give logits that differ by this much. That is loose enough for half precision, and for models such as
# Pythia that are noisy even in float32.
_TYPICAL_DIFFERENCE = 0.05
_WORST_DIFFERENCE = 1
# Lines are streamed if the first comes within this share of the time that the last one takes.
_EARLY_ENOUGH = 0.6


@dataclass(frozen=True, slots=True)
class Verdict:
    """The outcome of one check. `detail` says what was seen, or what was wrong."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, slots=True)
class _Stream:
    """One whole answer of the server. `arrivals` has the seconds from the request to each message."""

    status: int
    content_type: str
    messages: list[Message]
    arrivals: list[float]

    def of(self, kind: type) -> list[Any]:
        """Give the messages of one type."""
        return [message for message in self.messages if isinstance(message, kind)]


def check_server(remote: Remote) -> Iterator[Verdict]:
    """Run every check, and yield each verdict as it is reached. A check that fails does not stop the others."""
    checks = _Checks(remote)
    for name, run in (
        ("health", checks.health),
        ("manifest", checks.manifest),
        ("schemas", checks.schemas),
        ("order", checks.order),
        ("positions", checks.positions),
        ("results", checks.results),
        ("ranks", checks.ranks),
        ("bytes", checks.token_bytes),
        ("replay", checks.replay),
        ("errors", checks.errors),
        ("incremental", checks.incremental),
    ):
        try:
            yield Verdict(name, True, run())
        except LensportError as error:
            yield Verdict(name, False, str(error))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            yield Verdict(name, False, f"malformed answer ({type(error).__name__}: {first_line(error)})")


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise LensportError(failure)


class _Checks:
    """The checks. Each public method raises an error if the server is at fault, and otherwise says what it saw."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def health(self) -> str:
        """Check that the health route answers."""
        return f"ok at revision {self._remote.json(routes.HEALTH, kind=Health).model_revision}"

    def manifest(self) -> str:
        """Check the manifest's main keys, and that it names the same commit as the health route."""
        manifest = self._remote.manifest()
        _require(manifest.get("format") == "blah-jacobian-lens", "`format` is not blah-jacobian-lens")
        for key in _MANIFEST_KEYS:
            _require(manifest.get(key), f"`{key}` is missing")
        revision = manifest["model"]["revision"]
        _require(re.fullmatch("[0-9a-f]{40}", revision), "the revision is not a commit")
        _require(revision == self._remote.json(routes.HEALTH)["model_revision"], "/healthz names another revision")
        return f"{manifest['model']['repo_id']}, {len(manifest['sites'])} sites"

    def schemas(self) -> str:
        """Check the content type. Decoding the stream has already held each line against its schema."""
        _require(
            self._base.content_type.startswith("application/x-ndjson"), "the content type is not application/x-ndjson"
        )
        return f"{len(self._base.messages)} lines are valid messages"

    def order(self) -> str:
        """Check the order of the kinds of message."""
        kinds = [type(message) for message in self._base.messages]
        _require(kinds == [Meta, Prompt, *[Token] * (len(kinds) - 3), Done], "lines are not meta, prompt, tokens, done")
        return "meta, prompt, tokens, done"

    def positions(self) -> str:
        """Check that every position has one line, and that all the messages agree on the prompt."""
        (meta,), (prompt,), tokens, (done,) = (self._base.of(kind) for kind in (Meta, Prompt, Token, Done))
        length = len(prompt.tokens)
        _require(
            [t.position for t in tokens] == list(range(done.sequence_length)), "token lines skip or repeat positions"
        )
        _require(meta.prompt_length == done.prompt_length == length, "the prompt's lengths disagree")
        _require(
            [(t.position, t.id) for t in tokens[:length]] == [(t.position, t.id) for t in prompt.tokens],
            "prompt ids differ",
        )
        _require(all(t.generated == (t.position >= length) for t in tokens), "`generated` is wrong")
        _require(
            0 < len(tokens) - length <= _NEW_TOKENS, f"{len(tokens) - length} tokens were generated of {_NEW_TOKENS}"
        )
        return f"{length} prompt and {len(tokens) - length} generated"

    def results(self) -> str:
        """Check the order of each position's results, and that the last site's top token is what comes next."""
        (meta,) = self._base.of(Meta)
        sites = [site["id"] for site in self._remote.manifest()["sites"]]
        _require(
            (meta.sites, meta.modes) == (sites, ["jacobian", "logit"]), "meta does not list all sites and both modes"
        )
        for token in self._base.of(Token):
            cells = [(result.site, result.mode) for result in token.results]
            _require(
                cells == list(itertools.product(sites, meta.modes)),
                f"position {token.position} is not by site, then mode",
            )
        for token, following in itertools.pairwise(self._base.of(Token)):
            best = token.results[-1].top[0].id
            _require(not following.generated or following.id == best, "a greedy token is not the last site's best")
        return "by site, then mode; the last site gives the greedy tokens"

    def ranks(self) -> str:
        """Check that each top list is in order, and that the pins' ranks agree with it."""
        for token in self._base.of(Token):
            for result in token.results:
                where = f"at position {token.position}, {result.site}"
                logits = [entry.logit for entry in result.top]
                _require(
                    [entry.rank for entry in result.top] == list(range(1, _TOP_K + 1)), f"ranks are not 1..k {where}"
                )
                _require(logits == sorted(logits, reverse=True), f"logits are out of order {where}")
                _require(len({entry.id for entry in result.top}) == _TOP_K, f"a token repeats {where}")
        for token in self._repeated.of(Token):
            for result in token.results:
                _require([pin.id for pin in result.pinned or []] == self._pins, "`pinned` does not follow the request")
                shown = {entry.id: entry.rank for entry in result.top}
                for pin in result.pinned:
                    agrees = pin.rank == shown[pin.id] if pin.id in shown else pin.rank > _TOP_K
                    _require(agrees, f"a pinned rank disagrees with `top` at position {token.position}, {result.site}")
        return "top entries are ranked 1..k, and pins agree with them"

    def token_bytes(self) -> str:
        """Check that the tokens' bytes are valid, and that those of the prompt spell it."""
        tokens = self._base.of(Token)
        entries: list[Token | TopToken | PromptToken] = [*tokens, *self._base.of(Prompt)[0].tokens]
        entries += [entry for token in tokens for result in token.results for entry in result.top]
        # The schema leaves a token's text open: one server spells a space as U+0120. Only its bytes are exact.
        exact = [_bytes_of(entry) for entry in entries if entry.bytes_base64 is not None]
        if any(token.bytes_base64 is None for token in tokens):
            return f"{len(exact)} of {len(entries)} tokens have their bytes, which the protocol leaves optional"
        spelled = b"".join(_bytes_of(token) for token in tokens if not token.generated)
        if self._remote.manifest().get("tokenizer", {}).get("byte_vocab"):
            _require(b" in paris is" in spelled.lower(), "the prompt's tokens do not spell it, spaces included")
        _require("\ufffd".encode() not in spelled, "a fragment of a character lost its bytes")
        return f"{len(exact)} tokens have valid bytes, and those of the prompt spell it"

    def replay(self) -> str:
        """Check that the same tokens, sent as ids, give the same logits."""
        first, second = self._base.of(Token), self._repeated.of(Token)
        _require([t.id for t in first] == [t.id for t in second], "input_token_ids were not used as given")
        pairs = [
            (ours.logit, theirs.logit)
            for one, other in zip(first, second, strict=True)
            for a, b in zip(one.results, other.results, strict=True)
            for ours, theirs in zip(a.top, b.top, strict=True)
        ]
        errors = sorted(abs(a - b) for a, b in pairs)
        typical, worst = errors[len(errors) // 2], errors[-1]
        alike = typical <= _TYPICAL_DIFFERENCE and worst <= _WORST_DIFFERENCE
        _require(alike, f"the same ids gave logits that differ by up to {worst:.3g}")
        return f"the same ids give the same logits, within {worst:.1g}"

    def errors(self) -> str:
        """Check that each of some bad requests gets one error line with the right code."""
        cases = [
            (b"{", "invalid_request"),
            (b"{}", "invalid_request"),
            (b'{"prompt": "a", "input_token_ids": [1]}', "invalid_request"),
            (b'{"prompt": "a", "top_k": 0}', "invalid_request"),
            (b'{"prompt": "a", "sites": ["no.such.site"]}', "unsupported_site"),
        ]
        for body, code in cases:
            stream = self._post(body)
            ends_in_error = (
                len(stream.of(Error)) == 1 and isinstance(stream.messages[-1], Error) and not stream.of(Done)
            )
            _require(stream.status in (200, 400) and ends_in_error, f"{body.decode()} did not get one error line")
            _require(
                stream.of(Error)[0].code == code, f"{body.decode()} got {brief(stream.of(Error)[0].code)}, not {code}"
            )
        return f"{len(cases)} bad requests each got one error line"

    def incremental(self) -> str:
        """Check that lines arrive as they are computed, and not all together at the end.

        A model may be quick or stop early, so longer requests are tried before the server is blamed.
        """
        ids = [token.id for token in self._base.of(Token)]
        detail = "no stream was long enough to tell"
        for length, new_tokens in ((len(ids), 32), (48, 0), (200, 0), (200, 32)):
            request = {"input_token_ids": (ids * length)[:length], "max_new_tokens": new_tokens, "top_k": 1}
            stream = self._post(json.dumps(request).encode())
            times = [
                at for at, message in zip(stream.arrivals, stream.messages, strict=True) if isinstance(message, Token)
            ]
            if len(times) > 1:
                detail = f"the first token line came at {times[0]:.3f} s and the last at {times[-1]:.3f} s"
                if times[0] < _EARLY_ENOUGH * times[-1]:
                    return detail
        raise LensportError(f"lines are held back: {detail}")

    @cached_property
    def _base(self) -> _Stream:
        """The answer to one ordinary request, which most of the checks share."""
        return self._analyze(prompt=_PROMPT, max_new_tokens=_NEW_TOKENS, top_k=_TOP_K)

    @cached_property
    def _pins(self) -> list[int]:
        """Some tokens to pin, of which at least one is in a top list."""
        tokens = self._base.of(Token)
        return list(dict.fromkeys([tokens[-1].results[-1].top[1].id, tokens[-1].id, tokens[0].id]))

    @cached_property
    def _repeated(self) -> _Stream:
        """The answer when the first answer's tokens are sent again as ids, with pins."""
        ids = [token.id for token in self._base.of(Token)]
        return self._analyze(input_token_ids=ids, max_new_tokens=0, top_k=_TOP_K, pinned_token_ids=self._pins)

    def _analyze(self, **request: object) -> _Stream:
        stream = self._post(json.dumps(request).encode())
        for error in stream.of(Error):
            raise LensportError(f"a valid request got {error.code}: {error.message}")
        _require(stream.status == 200 and stream.of(Token), f"a valid request got status {stream.status} and no tokens")
        return stream

    def _post(self, body: bytes) -> _Stream:
        start = time.monotonic()
        with self._remote.request(routes.ANALYZE, body) as response:
            lines = [(line, time.monotonic() - start) for line in split_lines(response)]
        messages = [msgspec.json.decode(line, type=Message) for line, _ in lines]
        return _Stream(
            response.status_code, response.headers.get("content-type", ""), messages, [at for _, at in lines]
        )


def _bytes_of(entry: Token | TopToken | PromptToken) -> bytes:
    return base64.b64decode(entry.bytes_base64 or "", validate=True)
