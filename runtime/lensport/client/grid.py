"""A finished analysis, as arrays and as a page."""

import html
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.outputs.arrow import table_of
from lensport.outputs.figure import figure
from lensport.viewer import page
from lensport_schemas.messages import Done, Meta, Prompt, PromptToken, Token
from lensport_schemas.requests import Mode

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

    Where an entry is missing or a position was not read, ids are -1 and floats are NaN. In a notebook it draws itself.
    """

    request: dict[str, Any]
    meta: Meta
    tokens: list[Token]
    done: Done
    prompt: list[PromptToken] = field(default_factory=list)

    @property
    def completion(self) -> str:
        return self.done.completion

    @cached_property
    def token_ids(self) -> NDArray[np.int64]:
        return np.array([token.id for token in self.tokens], np.int64)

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
        return self._array("pinned", "rank", np.int64(-1))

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

    def svg(self, *, mode: Mode | None = None, pin: int | None = None, title: str | None = None) -> str:
        """A figure of the positions that were read: each cell's top token, or the rank of pin number `pin`."""
        return figure(self.meta, self.tokens, mode=mode, pin=pin, title=title)

    def html(self, names: dict[int, str] | None = None) -> str:
        """The viewer with this result inside, as one page that opens offline. `names` label pinned ids."""
        messages = msgspec.to_builtins([self.meta, Prompt(self.prompt), *self.tokens, self.done])
        return page({"request": self.request, "messages": messages, "names": names or {}})

    def __repr__(self) -> str:
        shape = f"{len(self.tokens)} positions, {len(self.meta.sites)} sites, modes {self.meta.modes}"
        return f"Grid({self.meta.model_repo!r}, {shape}, completion={self.completion!r})"

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:640px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def _array(self, part: str, name: str, missing: np.generic) -> NDArray[Any]:
        unread = [None] * len(self.meta.sites) * len(self.meta.modes)
        rows = [getattr(result, part, None) or [] for token in self.tokens for result in token.results or unread]
        array = np.full((len(rows), max(map(len, rows), default=0)), missing)
        for target, entries in zip(array, rows, strict=True):
            target[: len(entries)] = [missing if (value := getattr(e, name)) is None else value for e in entries]
        return array.reshape(len(self.tokens), len(self.meta.sites), len(self.meta.modes), array.shape[1])
