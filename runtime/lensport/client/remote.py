"""Send a `Lens`'s requests to a `blah-lens-http/1` server, over HTTP."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import msgspec
import numpy as np

from lensport.client.answers import StreamMessage, decode_lines, is_cut_short, refusal_of
from lensport.client.ranks import RanksAndScores
from lensport.errors import LensportError, Unreachable, first_line
from lensport.outputs.tensors import decode_vectors
from lensport.service.vectors import Vectors
from lensport_schemas import routes
from lensport_schemas.attribution import Attribution
from lensport_schemas.messages import Decomposition, Direction, Meta, Token, Tokenized

# A server sends a blank line after 10 s of silence, so this much means that it is gone.
_SILENCE_SECONDS = 120
_CONNECT_SECONDS = 10


class Remote:
    """A connection to a server. It has the same methods as `Local`.

    A method that takes a `body` posts it to the route of the same name. Every failure is raised as a `LensportError`.
    """

    # A server runs this many requests at once by default.
    concurrency = 8
    # This is enough to fill the steps of a server with a GPU.
    tokens_in_flight = 16384

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        headers = {b"Authorization": f"Bearer {token.strip()}".encode()} if token else {}
        self._client = httpx2.Client(
            headers=headers, timeout=httpx2.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS)
        )

    @contextmanager
    def request(self, path: str, body: bytes | None = None) -> Iterator[httpx2.Response]:
        """Make a GET, or with a body a POST, and give the response before its body has arrived."""
        method, headers = ("GET", {}) if body is None else ("POST", {"Content-Type": "application/json"})
        if self._client.is_closed:
            raise LensportError("this lens was closed")
        # An attribution sends nothing until it is whole, which for a long input can take many minutes.
        timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS) if path == routes.ATTRIBUTE else self._client.timeout
        try:
            with self._client.stream(
                method, self.url + path, content=body, headers=headers, timeout=timeout
            ) as response:
                yield response
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError) as error:
            # Its text would quote a bad header, and so the token.
            cause = "a header is not valid" if isinstance(error, httpx2.LocalProtocolError) else first_line(error)
            raise LensportError(f"can't send a request to {self.url}: {cause}") from None
        except httpx2.HTTPError as error:
            raise Unreachable(f"no answer from {self.url}: {first_line(error)}") from error

    def json(self, path: str, body: bytes | None = None, kind: Any = dict) -> Any:
        """Make a request, and decode its answer as the type `kind`."""
        with self.request(path, body) as response:
            self._require_ok(response)
            try:
                return msgspec.json.decode(response.read(), type=kind)
            except ValueError as error:
                if is_cut_short(response.content, error):
                    raise Unreachable(f"the answer of {self.url}{path} was cut short") from error
                raise LensportError(f"{self.url}{path} is not the protocol's JSON: {error}") from error

    def manifest(self) -> dict[str, Any]:
        return dict(self.json(routes.MANIFEST))

    def tokenize(self, body: bytes) -> Tokenized:
        found: Tokenized = self.json(routes.TOKENIZE, body, Tokenized)
        return found

    def messages(self, body: bytes) -> Generator[StreamMessage, None, None]:
        """Send a request to analyze, and yield its messages. Closing the generator hangs up, which stops it."""
        with self.request(routes.ANALYZE, body) as response:
            self._require_ok(response)
            yield from decode_lines(split_lines(response))

    def tokenize_input(self, fields: dict[str, Any]) -> Tokenized:
        """Tokenize a record's prompt or chat, given as plain JSON values."""
        return self.tokenize(json.dumps(fields).encode())

    def digest(self) -> str | None:
        """Ask for the digest of the bundle that the server has now, which a restart may have changed."""
        digest: str | None = (self.manifest().get("lensport", {}).get("serving") or {}).get("digest")
        return digest

    def ranks(self, request: dict[str, Any], pin_groups: tuple[int, ...]) -> RanksAndScores:
        """Run a request for a scan, and gather its arrays. The protocol has no groups, so every pin is ranked."""
        digest = None
        ranks, logprobs, scores = [], [], []
        for message in self.messages(json.dumps(request).encode()):
            if isinstance(message, Meta):
                digest = message.bundle_digest
            elif isinstance(message, Token):
                pins = [pin for result in message.results for pin in result.pinned or []]
                ranks += [pin.rank for pin in pins]
                logprobs += [pin.logprob for pin in pins]
                if message.concepts:
                    scores.append(np.array([site.scores for site in message.concepts], np.float64))
        shape = [len(request[key]) for key in ("read_positions", "sites", "modes", "pinned_token_ids")]
        return RanksAndScores(
            digest, np.reshape(ranks, shape), np.array(logprobs, np.float64).reshape(shape), np.array(scores)
        )

    def activations(self, body: bytes) -> Vectors:
        with self.request(routes.ACTIVATIONS, body) as response:
            self._require_ok(response)
            data = response.read()
        try:
            return decode_vectors(data)
        except (ValueError, TypeError) as error:
            raise Unreachable(f"the activations from {self.url} were cut short") from error

    def decompose(self, body: bytes) -> Decomposition:
        found: Decomposition = self.json(routes.DECOMPOSE, body, Decomposition)
        return found

    def attribute(self, body: bytes) -> Attribution:
        found: Attribution = self.json(routes.ATTRIBUTE, body, Attribution)
        return found

    def direction(self, body: bytes) -> Direction:
        found: Direction = self.json(routes.DIRECTION, body, Direction)
        return found

    def close(self) -> None:
        self._client.close()

    def _require_ok(self, response: httpx2.Response) -> None:
        if response.status_code != 200:
            raise refusal_of(str(response.url), response.status_code, response.read())


def split_lines(response: httpx2.Response) -> Iterator[bytes]:
    """Yield a response's lines, without the blank ones that are heartbeats.

    This splits only at newlines. The library's `iter_lines` also splits at U+2028, which a token's text may hold.
    """
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line + b"\n" for line in lines if line.strip())
    if rest.strip():
        yield rest + b"\n"
