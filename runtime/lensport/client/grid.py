"""A finished analysis, as arrays and as a page."""

import base64
import html
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.errors import InvalidRequest, brief
from lensport.outputs.arrow import table_of
from lensport.outputs.figure import figure
from lensport.viewer import page
from lensport_schemas.messages import Done, Meta, Prompt, PromptToken, Token, TopToken
from lensport_schemas.requests import Mode

# Worse than any token's rank. It is the largest int32, so that neither a sum nor a cast to 32 bits makes it negative.
_NO_RANK = 2**31 - 1
_COLUMNS = {
    "position": "int32",
    "token": "string",
    "generated": "bool",
    "site": "string",
    "mode": "string",
    "pinned": "bool",
    "rank": "int32",
    "id": "int32",
    "text": "string",
    "logit": "float32",
    "logprob": "float32",
}


@dataclass(frozen=True, repr=False)
class Grid:
    """Arrays are `[positions, sites, modes, k or pins]`, in the order of `meta.sites` and `meta.modes`.

    Where an entry is missing or a position was not read, ids are -1, floats are NaN, and ranks are `2**31 - 1`, which
    is worse than any token's. `pin_ids` has the ids of pins that were given as text or bytes. In a notebook a grid
    draws itself.
    """

    request: dict[str, Any]
    meta: Meta
    tokens: list[Token]
    done: Done
    prompt: list[PromptToken] = field(default_factory=list)
    pin_ids: dict[bytes, int] = field(default_factory=dict, compare=False)

    @property
    def completion(self) -> str:
        return self.done.completion

    @cached_property
    def token_ids(self) -> NDArray[np.int64]:
        return np.array([token.id for token in self.tokens], np.int64)

    @cached_property
    def was_read(self) -> NDArray[np.bool_]:
        """`[positions]`: which have readouts. `grid.pinned_ranks[grid.was_read]` leaves out the others."""
        return np.array([bool(token.results) for token in self.tokens], np.bool_)

    @cached_property
    def top_ids(self) -> NDArray[np.int64]:
        return self._array("top", "id", np.int64(-1))

    @cached_property
    def top_logits(self) -> NDArray[np.float32]:
        return self._array("top", "logit", np.float32("nan"))

    @cached_property
    def top_logprobs(self) -> NDArray[np.float32]:
        """NaN unless the request asked for `logprobs`."""
        return self._array("top", "logprob", np.float32("nan"))

    @cached_property
    def pinned_logits(self) -> NDArray[np.float32]:
        return self._array("pinned", "logit", np.float32("nan"))

    @cached_property
    def pinned_logprobs(self) -> NDArray[np.float32]:
        return self._array("pinned", "logprob", np.float32("nan"))

    @cached_property
    def pinned_ranks(self) -> NDArray[np.int64]:
        return self._array("pinned", "rank", np.int64(_NO_RANK))

    @cached_property
    def probes(self) -> NDArray[np.float64]:
        """`[positions, sites, probes]`"""
        values = np.full((len(self.tokens), len(self.meta.sites), len(self.request.get("probes", []))), np.nan)
        for own, token in zip(values, self.tokens, strict=True):
            own[...] = [site.values for site in token.probes] if token.probes else np.nan
        return values

    @cached_property
    def concepts(self) -> NDArray[np.float32]:
        """The scores, `[positions, sites, concepts]`, in the order of `meta.concept_sites` and `meta.concepts`."""
        shape = len(self.tokens), len(self.meta.concept_sites or []), len(self.meta.concepts or [])
        scores = np.full(shape, np.nan, np.float32)
        for own, token in zip(scores, self.tokens, strict=True):
            if token.concepts:
                own[...] = [site.scores for site in token.concepts]
        return scores

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with a row for each top token and each pin of each cell."""
        texts = {entry.id: entry.text for token in self.tokens for result in token.results for entry in result.top}
        rows = [
            (
                token.position,
                token.text,
                token.generated,
                result.site,
                result.mode,
                pinned,
                entry.rank,
                entry.id,
                texts.get(entry.id),
                entry.logit,
                entry.logprob,
            )
            for token in self.tokens
            for result in token.results
            for pinned, entries in ((False, result.top), (True, result.pinned or []))
            for entry in entries
        ]
        return table_of(_COLUMNS, rows)

    def svg(self, *, mode: Mode | None = None, pin: int | str | bytes | None = None, title: str | None = None) -> str:
        """A figure of the positions that were read: each cell's top token, or the rank of one `pin`.

        That is the pin's text, or its place among the pins, counted from 0.
        """
        number = None if pin is None else self._pin_number(pin)
        return figure(self.meta, self.tokens, mode=mode, pin=number, title=title)

    def html(self, names: dict[int, str] | None = None) -> str:
        """The viewer with this result inside, as one page that opens offline. `names` label pinned ids."""
        messages = msgspec.to_builtins([self.meta, Prompt(self.prompt), *self.tokens, self.done])
        pinned = {token_id: exact.decode(errors="replace") for exact, token_id in self.pin_ids.items()}
        return page({"request": self.request, "messages": messages, "names": pinned | (names or {})})

    def __repr__(self) -> str:
        shape = f"{len(self.tokens)} positions, {len(self.meta.sites)} sites, modes {self.meta.modes}"
        return f"Grid({self.meta.model_repo!r}, {shape}, completion={self.completion!r})"

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:640px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def _pin_number(self, pin: Any) -> int:
        pin = pin.tolist() if hasattr(pin, "tolist") else pin
        if isinstance(pin, Integral):
            return int(pin)
        # A pin that was given as an id has a known text only if it is also somewhere in the result.
        seen: list[PromptToken | TopToken] = [*self.prompt]
        seen += [entry for token in self.tokens for result in token.results for entry in result.top]
        ids = {base64.b64decode(each.bytes_base64 or ""): each.id for each in seen} | self.pin_ids
        exact = pin.encode() if isinstance(pin, str) else pin
        pinned: list[int] = self.request.get("pinned_token_ids") or []
        if not isinstance(exact, bytes) or ids.get(exact) not in pinned:
            remedy = "give that text in pinned_token_ids, or give a pin's place among them, counted from 0"
            raise InvalidRequest(f"no pin is known as {brief(pin)}; {remedy}")
        return pinned.index(ids[exact])

    def _array(self, part: str, name: str, missing: np.generic) -> NDArray[Any]:
        unread = [None] * len(self.meta.sites) * len(self.meta.modes)
        rows = [getattr(result, part, None) or [] for token in self.tokens for result in token.results or unread]
        array = np.full((len(rows), max(map(len, rows), default=0)), missing)
        for target, entries in zip(array, rows, strict=True):
            target[: len(entries)] = [missing if (value := getattr(e, name)) is None else value for e in entries]
        return array.reshape(len(self.tokens), len(self.meta.sites), len(self.meta.modes), array.shape[1])
