"""`lensport.open`, and the lens that it gives."""

import base64
import inspect
import json
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lensport.backend.backend import DecoderName, ProviderName
from lensport.bundle.folder import open_bundle
from lensport.bundle.sites import Site, Sites
from lensport.client.analysis import Analysis, collect_unless
from lensport.client.batches import in_order
from lensport.client.fields import (
    Array,
    Concepts,
    TokenLike,
    body_of,
    fields_of,
    listed_pins,
    on_the_wire,
    require_several,
)
from lensport.client.grid import Grid
from lensport.client.local import Local
from lensport.client.remote import Remote
from lensport.errors import BadBundle, InvalidRequest, LensportError, brief
from lensport.service.limits import NO_LIMITS
from lensport.service.service import EngineOptions, start_service
from lensport_schemas.messages import Decomposition, PromptToken, Result, TopToken
from lensport_schemas.requests import MODES, ChatMessage, Intervention, Mode

Chat = Sequence[ChatMessage | Mapping[str, Any]]
Interventions = Sequence[Intervention | Mapping[str, Any]]
# With JSON's 25 bytes a number, a request stays within a server's default limits.
_NUMBERS_AT_ONCE, _VECTORS_AT_ONCE = 2**17, 32
_NOT_FOR_DECODING = ("probes", "concepts", "interventions", "read_positions", "read_from")


@dataclass(frozen=True, slots=True)
class Activations:
    """`residuals` are block outputs, and `projections` are those carried by J: `[positions, sites, width]`.

    `token_ids` are the whole input's, and `positions` those that were read.
    """

    token_ids: NDArray[np.int64]
    sites: list[str]
    residuals: NDArray[np.float32]
    projections: NDArray[np.float32]
    positions: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))


class Lens:
    """A bundle or a server, from `lensport.open`. Threads may share it, and their requests are batched.

    A site is a block's number or name, and several may be a range or a text such as "4,8-11". A token is its id, or
    its exact text or bytes.
    """

    def __init__(self, backend: Local | Remote) -> None:
        self._connection = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self._connection.manifest()

    @property
    def sites(self) -> list[str]:
        return [site["id"] for site in self.manifest["sites"]]

    @property
    def lenses(self) -> list[str]:
        """The names that `lens=` takes. The first is the default."""
        return [lens["name"] for lens in self.manifest.get("lensport", {}).get("lenses", [])] or ["jacobian"]

    def analyze(
        self,
        prompt: str | None = None,
        *,
        chat: Chat | None = None,
        input_token_ids: Sequence[int] | None = None,
        max_new_tokens: int = 64,
        temperature: float = 0,
        seed: int | None = None,
        top_k: int = 8,
        modes: Sequence[Mode] | str = MODES,
        sites: Sites | None = None,
        filter_non_word_tokens: bool = False,
        pinned_token_ids: Sequence[TokenLike] | None = None,
        logprobs: bool = False,
        interventions: Interventions | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        lens: str | None = None,
        read_positions: Sequence[int] | None = None,
        read_from: int | None = None,
        probes: Array | None = None,
        stop: str | Sequence[str] | None = None,
        top_p: float | None = None,
        cache_salt: str | None = None,
        concepts: Concepts | None = None,
        concept_sites: Sites | None = None,
    ) -> Analysis:
        """Read a prompt and generate. The arguments are the protocol's request fields."""
        pinned_token_ids = None if pinned_token_ids is None else listed_pins(pinned_token_ids)
        body = self._body(**{name: value for name, value in locals().items() if name != "self"})
        request = json.loads(body)
        pins = zip(pinned_token_ids or [], request.get("pinned_token_ids", []), strict=True)
        pin_ids = {pin.encode() if isinstance(pin, str) else pin: i for pin, i in pins if isinstance(pin, str | bytes)}
        analysis = Analysis(request, self._connection.messages(body), pin_ids=pin_ids)
        _warn_of(analysis.meta.ignored)
        return analysis

    def analyze_many(self, inputs: Iterable[str | Chat | Mapping[str, Any]], **fields: Any) -> Iterator[Grid]:
        """Each input's `Grid`, in order, with many in flight. An input is a prompt, a chat, or fields of its own.

        Closing or dropping the iterator stops the requests that are in flight.
        """
        return grids_of(self, inputs, fields, threading.Event())

    def activations(
        self,
        prompt: str | None = None,
        *,
        sites: Sites | None = None,
        read_positions: Sequence[int] | None = None,
        **fields: Any,
    ) -> Activations:
        """The raw vectors. `fields` are `analyze`'s for the input, `interventions`, `lens` and `read_from`."""
        found = self._connection.activations(
            self._body(prompt=prompt, sites=sites, read_positions=read_positions, **fields)
        )
        _warn_of(found.meta.ignored)
        return Activations(found.token_ids, found.meta.sites, found.residuals, found.projections, found.positions)

    def decompose(
        self, prompt: str | None = None, *, site: Site, position: int = -1, k: int = 25, **fields: Any
    ) -> Decomposition:
        """One residual as at most k tokens. `fields` are `analyze`'s for the input, `interventions` and `lens`."""
        found = self._connection.decompose(self._body(prompt=prompt, site=site, position=position, k=k, **fields))
        _warn_of(found.ignored)
        return found

    def direction(self, token: TokenLike, site: Site, *, lens: str | None = None) -> NDArray[np.float32]:
        """`[width]`: the unit vector along which `steer` pushes for this token."""
        return np.array(self._connection.direction(self._body(token_id=token, site=site, lens=lens)).vector, np.float32)

    def decode(self, vectors: Array, site: Site, *, mode: Mode = "jacobian", **fields: Any) -> list[list[TopToken]]:
        """The top tokens of each of `[count, width]` vectors, or of one, read as if it were that site's residual.

        `fields` are `analyze`'s `top_k`, `lens`, `logprobs`, `filter_non_word_tokens` and `pinned_token_ids`. Pins
        follow each vector's top tokens, in the order given, with their ranks in the whole vocabulary.
        """
        _warn_of([name for name in _NOT_FOR_DECODING if fields.pop(name, None) is not None])
        rows = np.atleast_2d(vectors.tolist() if hasattr(vectors, "tolist") else vectors)
        at_once, filler = (
            max(1, min(_VECTORS_AT_ONCE, _NUMBERS_AT_ONCE // max(1, rows.shape[1]))),
            self.tokenize("a")[-1].id,
        )

        def request(part: NDArray[Any]) -> dict[str, Any]:
            patch = {"kind": "patch", "sites": site, "positions": range(len(part)), "vectors": part}
            return {"input_token_ids": [filler] * len(part), "interventions": [patch]}

        requests = (request(rows[first : first + at_once]) for first in range(0, len(rows), at_once))
        decoded = []
        for grid in self.analyze_many(requests, sites=site, modes=[mode], max_new_tokens=0, **fields):
            ids = grid.request.get("pinned_token_ids")
            spelled = self.tokenize(input_token_ids=ids) if ids else []
            decoded += [_top_and_pins(token.results[0], spelled) for token in grid.tokens]
        return decoded

    def tokenize(self, text: str | None = None, **fields: Any) -> list[PromptToken]:
        """A text's tokens, with no special tokens added. With `prompt=` or `chat=`, those that `analyze` would read."""
        return self._connection.tokenize(self._body(text=text, **fields)).tokens

    def token_id(self, text: str | bytes) -> int:
        """The id of the token with exactly this text, or these bytes. Most words start with a space."""
        if isinstance(text, bytes):
            found = self._connection.tokenize(self._body(text="", bytes_base64=base64.b64encode(text).decode()))
        else:
            found = self._connection.tokenize(self._body(text=text))
        # An older server only splits text, and SentencePiece then puts a space before it.
        pieces = [token.text for token in found.tokens]
        token = found.token or (found.tokens[-1] if pieces in ([text], [" ", text]) else None)
        if token is None:
            raise InvalidRequest(f"{brief(text)} is not one token" + (f" but {brief(pieces, 200)}" if pieces else ""))
        return token.id

    def close(self) -> None:
        self._connection.close()

    def _body(self, **fields: Any) -> bytes:
        return body_of(on_the_wire(fields, lambda: self.sites, self.token_id))


def open(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    digest: str | None = None,
    token: str | None = None,
    provider: ProviderName = "auto",
    threads: int | None = None,
    screening: bool = True,
    device_id: int = 0,
    max_context: int | None = None,
    max_running: int = 64,
    decoder: DecoderName = "auto",
    low_memory: bool | None = None,
    prefix_cache: bool = True,
) -> Lens:
    """Open a bundle's folder, a Hub `repo@revision`, or a server's URL.

    `revision` (the model's commit) and `digest` refuse any other bundle. `token`, or else `LENSPORT_TOKEN`,
    is for a server. The other options are for a bundle, and are those of `lensport serve`. On a GPU, a `max_context`
    below the model's own leaves room for more requests at once, of which `max_running` share a step.
    """
    if not str(source).startswith(("http://", "https://")):
        if max_running < 1:
            raise LensportError(f"max_running can't be {max_running}")
        bundle = open_bundle(source, revision=revision, digest=digest)
        limits = NO_LIMITS if max_context is None else replace(NO_LIMITS, max_context=max_context)
        options = EngineOptions(
            provider=provider,
            device_id=device_id,
            threads=threads,
            screening=screening,
            max_running=max_running,
            decoder=decoder,
            low_memory=low_memory,
            prefix_cache=prefix_cache,
        )
        service = start_service(bundle, limits, options)
        for warning in service.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return Lens(Local(service))
    lens = Lens(Remote(str(source), token or os.environ.get("LENSPORT_TOKEN")))
    serving = lens.manifest.get("lensport", {}).get("serving") or {}
    for pinned, found in (
        (revision, lens.manifest.get("model", {}).get("revision")),
        (digest, serving.get("digest")),
    ):
        if pinned is not None and pinned.removeprefix("sha256:") != str(found).removeprefix("sha256:"):
            raise BadBundle(f"{source} serves {found}, not the pinned {brief(pinned)}")
    return lens


def connection_of(lens: Lens) -> Local | Remote:
    """For the rest of lensport, which is not held to the public interface."""
    return lens._connection


def grids_of(lens: Lens, inputs: Iterable[Any], fields: dict[str, Any], abandoned: threading.Event) -> Iterator[Grid]:
    """`analyze_many`. Any thread may set `abandoned`, which stops the requests that are in flight."""
    require_several(inputs)
    known = inspect.signature(lens.analyze).parameters

    def ask(numbered: tuple[int, Any]) -> Grid:
        number, given = numbered
        with lens.analyze(**fields | fields_of(given, number, known)) as analysis:
            return collect_unless(abandoned, analysis)

    return in_order(ask, enumerate(inputs), connection_of(lens).concurrency, abandoned)


def _top_and_pins(result: Result, spelled: list[PromptToken]) -> list[TopToken]:
    pins = zip(result.pinned or [], spelled, strict=True)
    return result.top + [
        TopToken(pin.id, token.text, pin.logit, pin.rank, token.bytes_base64, pin.logprob) for pin, token in pins
    ]


def _warn_of(ignored: list[str] | None) -> None:
    if ignored:
        warnings.warn(f"these had no effect: {', '.join(ignored)}", UserWarning, stacklevel=3)
