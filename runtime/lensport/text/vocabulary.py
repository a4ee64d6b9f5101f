"""A tokenizer's tokens as exact bytes, and which of them are real, special or words."""

import json
import re
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from lensport.errors import InvalidRequest, LensportError

_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
# Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(_HIDDEN_BYTES)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A tokenizer, and the exact bytes of each of its tokens.

    A *real* token has both a text and a row in the embedding, so its id is below `rows`. Tokenizers and embeddings
    often differ in size, in either direction.
    """

    def __init__(self, tokenizer_json: str, rows: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(self._tokenizer.model, models.BPE):
            # Each thread would cache 10,000 words of its own, and the time that this saves is nothing beside a model's.
            self._tokenizer.model._resize_cache(0)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._steps = _decoder_steps(self._tokenizer.decoder)
        self.kind = _kind_of(self._steps)
        self.rows = rows

    @property
    def covers_all_bytes(self) -> bool:
        """Whether any bytes at all can be encoded, with no unknown token."""
        return bool(self._steps & {"ByteLevel", "ByteFallback"})

    @property
    def special_ids(self) -> list[int]:
        return sorted(token_id for token_id, token in self._added.items() if token.special)

    def is_real(self, token_id: int) -> bool:
        return token_id < self.rows and self._tokenizer.id_to_token(token_id) is not None

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        """A mask `[rows]` of the real tokens."""
        return np.array([self.is_real(token_id) for token_id in range(self.rows)])

    @cached_property
    def words(self) -> NDArray[np.bool_]:
        """A mask `[rows]` of the word tokens, which are whole UTF-8, have a letter or digit, and aren't special."""
        special = set(self.special_ids)
        return np.array([self.is_real(i) and i not in special and self._is_word(i) for i in range(self.rows)])

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the number of characters that one token stands for."""
        return max(len(self._tokenizer.id_to_token(token_id) or "") for token_id in range(self.rows))

    def bytes_of(self, token_id: int) -> bytes:
        """Return the bytes that a token stands for, which may be only part of a character."""
        added = self._added.get(token_id)
        piece: str = added.content if added else self._tokenizer.id_to_token(token_id) or ""
        # Gemma lists runs of spaces both as pieces and as added tokens, and they mean spaces.
        if self.kind == "sentencepiece" and (not added or self._tokenizer.model.token_to_id(piece) is not None):
            fallback = _FALLBACK_BYTE.fullmatch(piece) if self.covers_all_bytes else None
            return bytes.fromhex(fallback[1]) if fallback else piece.replace("\u2581", " ").encode()
        if self.kind == "byte-level-bpe" and not added and all(c in _BYTE_OF for c in piece):
            return bytes(_BYTE_OF[c] for c in piece)
        return piece.encode()

    def id_of(self, exact: bytes) -> int | None:
        """Return the real token with exactly these bytes, or None.

        Encoding them would not tell, since a tokenizer may add a space, or split them in another way.
        """
        return self._ids_by_bytes.get(exact)

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        """The tokens by their bytes. Of two with the same bytes, an added token wins and a fallback byte loses."""

        def preference(token_id: int) -> tuple[bool, bool, int]:
            fallback = _FALLBACK_BYTE.fullmatch(self._tokenizer.id_to_token(token_id) or "")
            return token_id in self._added, fallback is None, -token_id

        return {self.bytes_of(i): i for i in sorted(np.flatnonzero(self.real).tolist(), key=preference)}

    def added_token_in(self, text: str) -> str | None:
        """Return the text of some added token that occurs in `text`, or None."""
        return next((t.content for t in self._added.values() if t.content.strip() and t.content in text), None)

    def text_of(self, *token_ids: int) -> str:
        """Decode the tokens' bytes together, so that a character which is split over tokens comes out whole."""
        return b"".join(map(self.bytes_of, token_ids)).decode(errors="replace")

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            surrogate = f"U+{ord(text[error.start]):04X}"
            raise InvalidRequest(f"the text has a lone surrogate, {surrogate}, which is no character") from None
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the start and end of each token's characters in the text, with no special tokens added."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        return list(encoding.offsets)

    def _is_word(self, token_id: int) -> bool:
        try:
            text = self.bytes_of(token_id).decode()
        except UnicodeDecodeError:
            return False
        return is_word(text)


def is_word(text: str) -> bool:
    """Say whether a text has a letter or a number in it, in any script."""
    return any(unicodedata.category(c)[0] in "LN" for c in text)


def _decoder_steps(decoder: Any) -> set[str]:
    """Return the type names of the steps in a tokenizer's decoder, which show how its tokens spell bytes."""
    if decoder is None:
        return set()
    description = json.loads(decoder.__getstate__())
    return {step["type"] for step in description.get("decoders", [description])}


def _kind_of(steps: set[str]) -> str:
    if "ByteLevel" in steps:
        return "byte-level-bpe"
    if steps & {"Metaspace", "Replace", "ByteFallback"}:
        return "sentencepiece"
    if steps <= {"Fuse"}:
        return "plain"
    raise LensportError(f"a {'+'.join(sorted(steps))} tokenizer's tokens have no exact bytes, which the protocol needs")
