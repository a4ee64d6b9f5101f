"""A finished analysis, as arrays and as a page."""

import base64
import html
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.client.named_axes import grid_dataset
from lensport.client.table import grid_text, pin_texts
from lensport.errors import InvalidRequest, brief
from lensport.outputs.arrow import table_of
from lensport.outputs.figure import figure
from lensport.viewer import page
from lensport_schemas.messages import Done, Meta, NamedToken, Prompt, PromptToken, Token, TopToken
from lensport_schemas.requests import Mode

if TYPE_CHECKING:
    import xarray

# This stands for a missing rank. It is worse than any token's, and as the largest int32 it stays positive both in a
# sum and in a cast to 32 bits.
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
    """A finished analysis: what each lens read at each position and site. `Analysis.collect` makes one.

    In a notebook it draws itself. `to_xarray` gives its numbers with named axes, and the properties give them as plain
    NumPy arrays. Those have a row for every position, and their sites and modes are in the order of `meta.sites` and
    `meta.modes`. Where a position was not read or an entry is missing, ids are -1, floats are NaN, and ranks are
    `2**31 - 1`, which is worse than any token's.

    Attributes:
        request: The request's fields as they were sent, with sites as names and tokens as ids.
        meta: What was run: the model, lens, sites, modes and seed.
        tokens: One message for each position, with its token and its readouts. The generated ones come last.
        done: How the run ended, with the completion and the `finish_reason`.
        prompt: The input's tokens. In a chat, each says which message it belongs to.
        pin_ids: The id of each pin that was given as text or bytes, by its bytes.

    Examples:
        >>> grid = lens.analyze("The capital of France is", max_new_tokens=0, top_k=3).collect()
        >>> grid.top_ids.shape  # [positions, sites, modes, k]
        (5, 30, 2, 3)
    """

    request: dict[str, Any]
    meta: Meta
    tokens: list[Token]
    done: Done
    prompt: list[PromptToken] = field(default_factory=list)
    pin_ids: dict[bytes, int] = field(default_factory=dict, compare=False)

    @property
    def completion(self) -> str:
        """The generated text, without the end-of-sequence token or the `stop` text."""
        return self.done.completion

    @cached_property
    def token_ids(self) -> NDArray[np.int64]:
        """The id of the token at each position, `[positions]`: the input's, and then the generated ones."""
        return np.array([token.id for token in self.tokens], np.int64)

    @cached_property
    def was_read(self) -> NDArray[np.bool_]:
        """Whether each position has readouts, `[positions]`. Index an array with it to leave out the others."""
        return np.array([bool(token.results) for token in self.tokens], np.bool_)

    @cached_property
    def top_ids(self) -> NDArray[np.int64]:
        """The ids of each readout's top tokens, best first, `[positions, sites, modes, k]`."""
        return self._array("top", "id", np.int64(-1))

    @cached_property
    def top_logits(self) -> NDArray[np.float32]:
        """The top tokens' logits, `[positions, sites, modes, k]`."""
        return self._array("top", "logit", np.float32("nan"))

    @cached_property
    def top_logprobs(self) -> NDArray[np.float32]:
        """The top tokens' log-probabilities, `[positions, sites, modes, k]`. They are NaN without `logprobs=True`."""
        return self._array("top", "logprob", np.float32("nan"))

    @cached_property
    def pinned_logits(self) -> NDArray[np.float32]:
        """The pinned tokens' logits, `[positions, sites, modes, pins]`."""
        return self._array("pinned", "logit", np.float32("nan"))

    @cached_property
    def pinned_logprobs(self) -> NDArray[np.float32]:
        """The pins' log-probabilities, `[positions, sites, modes, pins]`. They are NaN without `logprobs=True`."""
        return self._array("pinned", "logprob", np.float32("nan"))

    @cached_property
    def pinned_ranks(self) -> NDArray[np.int64]:
        """The pinned tokens' ranks in the whole vocabulary, where 1 is the best, `[positions, sites, modes, pins]`."""
        return self._array("pinned", "rank", np.int64(_NO_RANK))

    @cached_property
    def probes(self) -> NDArray[np.float64]:
        """Each probe's dot product with each residual, `[positions, sites, probes]`."""
        values = np.full((len(self.tokens), len(self.meta.sites), len(self.request.get("probes", []))), np.nan)
        for own, token in zip(values, self.tokens, strict=True):
            own[...] = [site.values for site in token.probes] if token.probes else np.nan
        return values

    @cached_property
    def concepts(self) -> NDArray[np.float32]:
        """The concepts' scores, in standard deviations above ordinary text, `[positions, sites, concepts]`.

        The sites are `meta.concept_sites`, and the concepts are `meta.concepts`.
        """
        shape = len(self.tokens), len(self.meta.concept_sites or []), len(self.meta.concepts or [])
        scores = np.full(shape, np.nan, np.float32)
        for own, token in zip(scores, self.tokens, strict=True):
            if token.concepts:
                own[...] = [site.scores for site in token.concepts]
        return scores

    def to_text(self, *, width: int = 120) -> str:
        """Give the tables that `lensport analyze` prints, as plain text.

        Each mode has a table of top tokens and one of ranks for each pin, and each concept has one of scores. A row is
        a position, and a column is a site. A `·` stands for a space, and a `+` marks a generated token.

        Args:
            width: The most characters in a line. If the sites do not all fit, evenly spaced ones are shown.

        Examples:
            >>> prompt = "The capital of France is the city of"
            >>> grid = lens.analyze(prompt, max_new_tokens=0, sites=-1, modes="logit", read_from=-1).collect()
            >>> print(grid.to_text())
            Logit lens: top token
                             block.029
              7 ·of          ·Paris
        """
        return grid_text(self, width)

    def to_xarray(self) -> "xarray.Dataset":
        """Give the grid's arrays with named and labelled axes. This needs the `notebook` extra.

        The dataset has only the positions that were read, and only the arrays that the request asked for:

        - `top_texts`, `top_ids`, `top_logits` and `top_logprobs` are `[position, site, mode, rank]`.
        - `pinned_ranks`, `pinned_logits` and `pinned_logprobs` are `[position, site, mode, pin]`.
        - `probes` is `[position, site, probe]`.
        - `concepts` is `[position, concept_site, concept]`.

        A site is labelled with its block's number, a pin with its text, and a concept with its name. Ranks count from
        1. Each position also has the coordinates `token`, `token_id` and `generated`, and each pin has `pin_id`.

        Examples:
            >>> prompt = "The capital of France is the city of"
            >>> found = lens.analyze(prompt, max_new_tokens=0, pinned_token_ids=[" Paris"]).collect().to_xarray()
            >>> found.pinned_ranks.sel(position=7, site=29, mode="jacobian", pin=" Paris").item()
            1
        """
        return grid_dataset(self, pin_texts(self))

    def to_arrow(self) -> Any:
        """Give a `pyarrow.Table` with a row for each top token and each pin of each readout. It needs the `scan` extra.

        Its columns are `position`, `token`, `generated`, `site`, `mode`, `pinned`, `rank`, `id`, `text`, `logit` and
        `logprob`. `token` is the text at that position, and `text` is that of the token that the lens ranked.
        """
        texts = {entry.id: entry.text for token in self.tokens for result in token.results for entry in result.top}
        texts |= {token.id: token.text for token in self.meta.named_tokens or []}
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
        """Draw the positions that were read as an SVG figure, with each cell's top token or one pin's rank.

        Args:
            mode: Which lens's readouts to draw. By default, the first of `meta.modes`.
            pin: The pin whose ranks to draw: its text, or its place among the pins, counted from 0.
            title: The figure's heading. By default, it names the model, the lens and any edits.

        Returns:
            The text of an SVG file.
        """
        number = None if pin is None else self._pin_number(pin)
        return figure(self.meta, self.tokens, mode=mode, pin=number, title=title)

    def html(self, names: dict[int, str] | None = None) -> str:
        """Give the viewer with this result inside, as the text of one HTML page that opens offline.

        Args:
            names: A label for each pinned token's id, where it should differ from the token's text.
        """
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
        """Find a pin's place among the pins, from its text or from that place itself."""
        pin = pin.tolist() if hasattr(pin, "tolist") else pin
        if isinstance(pin, Integral):
            return int(pin)
        # An older server names no pins. One that was given as an id then has a text only if it is also in a result.
        seen: list[NamedToken | PromptToken | TopToken] = [*(self.meta.named_tokens or []), *self.prompt]
        seen += [entry for token in self.tokens for result in token.results for entry in result.top]
        ids = {base64.b64decode(each.bytes_base64 or ""): each.id for each in seen} | self.pin_ids
        exact = pin.encode() if isinstance(pin, str) else pin
        pinned: list[int] = self.request.get("pinned_token_ids") or []
        if not isinstance(exact, bytes) or ids.get(exact) not in pinned:
            remedy = "give that text in pinned_token_ids, or give a pin's place among them, counted from 0"
            raise InvalidRequest(f"no pin is known as {brief(pin)}; {remedy}")
        return pinned.index(ids[exact])

    def _array(self, part: str, name: str, missing: np.generic) -> NDArray[Any]:
        """Gather the field `name` of each result's `top` or `pinned` entries, padded with `missing`."""
        unread = [None] * len(self.meta.sites) * len(self.meta.modes)
        rows = [getattr(result, part, None) or [] for token in self.tokens for result in token.results or unread]
        array = np.full((len(rows), max(map(len, rows), default=0)), missing)
        for target, entries in zip(array, rows, strict=True):
            values = [getattr(entry, name) for entry in entries]
            target[: len(values)] = [missing if value is None else value for value in values]
        return array.reshape(len(self.tokens), len(self.meta.sites), len(self.meta.modes), array.shape[1])
