"""Decide when generated text may be sent: never part of a stop text, and never half of a character."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import AnyStr

from lensport.text.vocabulary import Vocabulary


def unfinished_marker(text: AnyStr, markers: Sequence[AnyStr]) -> int:
    """The length of the longest end of `text` that one of the markers starts with. For "a</th" and "</think>", 4."""
    lengths = (
        length
        for marker in markers
        for length in range(1, min(len(marker), len(text) + 1))
        if text.endswith(marker[:length])
    )
    return max(lengths, default=0)


@dataclass(frozen=True, slots=True)
class Released:
    """A token that may now be sent, with the text that it completes."""

    position: int
    id: int
    text: str


class TextStream:
    """Turns generated tokens into text. A token is held for as long as a stop text might start within it.

    Stop texts are matched on bytes, with those of the `hidden_ids` included, just as the engine matches them.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[bytes], hidden_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._hidden_ids = hidden_ids
        self._held: list[tuple[int, int, bytes]] = []  # Each token's position, id and bytes.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, position: int, token_id: int) -> list[Released]:
        self._held.append((position, token_id, self._vocabulary.bytes_of(token_id)))
        held = b"".join(spelling for _, _, spelling in self._held)
        stop = min((held.index(stop) for stop in self._stops if stop in held), default=None)
        if stop is not None:
            return self._release_and_drop_from(stop)
        safe = len(held) - unfinished_marker(held, self._stops)
        released = []
        while self._held and len(self._held[0][2]) <= safe:
            safe -= len(self._held[0][2])
            released.append(self._release(*self._held.pop(0)))
        return released

    def finish(self) -> tuple[list[Released], str]:
        """The tokens that are still held, and U+FFFD if the answer ends within a character."""
        released = [self._release(*token) for token in self._held]
        self._held = []
        return released, self._decoder.decode(b"", final=True)

    def cut_off(self) -> list[Released]:
        """End the answer before a token that is withheld, which might have completed a stop text or a character."""
        held = b"".join(spelling for _, _, spelling in self._held)
        return self._release_and_drop_from(len(held) - unfinished_marker(held, self._stops))

    def _release_and_drop_from(self, length: int) -> list[Released]:
        released = []
        for position, token_id, spelling in self._held:
            if length > 0:
                released.append(self._release(position, token_id, spelling[:length]))
            length -= len(spelling)
        self._held = []
        return released

    def _release(self, position: int, token_id: int, spelling: bytes) -> Released:
        return Released(position, token_id, "" if token_id in self._hidden_ids else self._decoder.decode(spelling))
