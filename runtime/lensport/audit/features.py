"""What the first pass saved, read back a batch at a time: each record's words and its mean residuals."""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from scipy import sparse

from lensport.audit.folder import AuditFolder, batches_in
from lensport.audit.passes import Reading
from lensport.audit.samples import Sample
from lensport.backend.buffers import Floats, Ints

_ROUNDING = 1e-5


class Features:
    """Words are numbered as they are met, and each batch's matrices go to `scratch`, since they are read many times.

    A source of words is a mode, or the text itself. `sample` is the labelled records that could be read.
    """

    def __init__(self, folder: AuditFolder, reading: Reading, labelled: Sample, scratch: dict[str, IO[bytes]]) -> None:
        self._folder, self.reading, self._scratch = folder, reading, scratch
        self._numbers: dict[str, int] = {}
        self._spellings = Counter[str]()
        self._batch_count = 0
        tokens = np.zeros(len(labelled), np.int64)
        for places, columns in self._rows(labelled, ["tokens", *scratch]):
            tokens[places] = columns["tokens"]
            self._batch_count += 1
            for source, file in scratch.items():
                pickle.dump((labelled.records[places], *self._numbered(columns[source], source)), file)
        self.sample, self._tokens = labelled[tokens > 0], tokens[tokens > 0]

    @property
    def word_count(self) -> int:
        return len(self._numbers)

    def spellings(self) -> list[str]:
        """Each word as the first mode most often spells it, or in lower case if that never shows it."""
        words = list(self._numbers)
        for spelling, _ in sorted(self._spellings.items(), key=lambda item: item[::-1]):
            words[self._numbers[spelling.casefold()]] = spelling
        return words

    def tokens(self, sample: Sample) -> Ints:
        """How many of each record's tokens were read."""
        return self._tokens[np.searchsorted(self.sample.records, sample.records)]

    def presence(self, source: str, sample: Sample) -> Iterator[tuple[Ints, sparse.csr_array]]:
        file = self._scratch[source]
        file.seek(0)
        for _ in range(self._batch_count):
            records, words, ends = pickle.load(file)
            rows, places = sample.find(records)
            if len(rows):
                ones = np.ones(len(words), np.float32)
                yield places, sparse.csr_array((ones, words, ends), shape=(len(records), self.word_count))[rows]

    def residuals(self, sample: Sample, site: int) -> Iterator[tuple[Ints, Floats]]:
        name = self.reading.sites[site]
        for places, columns in self._rows(sample, [name]):
            yield places, np.stack([np.frombuffer(cell, np.float32) for cell in columns[name]])

    def all_alike(self, sample: Sample) -> bool:
        """Whether the records' residuals differ by no more than rounding, which leaves nothing to learn."""
        first = None
        for _, batch in self.residuals(sample, len(self.reading.sites) - 1):
            first = batch[0] if first is None else first
            if np.abs(batch - first).max() > _ROUNDING * np.abs(first).max():
                return False
        return True

    def differences_by_site(self, sample: Sample) -> Floats:
        """`[words, sites]`: the rate at which a site shows a word in the positive records, less that in the others."""
        sites, mode = len(self.reading.sites), self.reading.modes[0]
        counts = np.zeros((2, self.word_count, sites), np.int32)
        for places, columns in self._rows(sample, [mode, "word_sites"]):
            for positive, words, bits in zip(
                sample.positive[places], columns[mode], columns["word_sites"], strict=True
            ):
                numbers = [self._numbers[word.casefold()] for word in _split(words)]
                packed = np.frombuffer(bits, np.uint8).reshape(len(numbers), self.reading.bytes_a_word)
                counts[int(positive), numbers] += np.unpackbits(packed, axis=1, count=sites, bitorder="little")
        return np.asarray(counts[1] / sample.positive.sum() - counts[0] / (~sample.positive).sum(), np.float32)

    def _numbered(self, cells: Sequence[str], source: str) -> tuple[np.ndarray, np.ndarray]:
        """A batch's words as the indices and the index pointers of a CSR matrix."""
        rows, numbers = [_split(cell) for cell in cells], self._numbers
        if source == self.reading.modes[0]:
            self._spellings.update(word for row in rows for word in row)
        words = [numbers.setdefault(word.casefold(), len(numbers)) for row in rows for word in row]
        return np.array(words, np.int32), np.cumsum([0, *map(len, rows)], dtype=np.int32)

    def _rows(self, sample: Sample, names: list[str]) -> Iterator[tuple[Ints, dict[str, list[Any]]]]:
        """The sample's records that were not skipped: their places in it, and these columns' values."""
        for batch in batches_in(self._folder.readings, ["record", *names]):
            batch = batch.drop_null()
            rows, places = sample.find(batch["record"].to_numpy())
            if len(rows):
                yield places, batch.select(names).take(rows).to_pydict()


@contextmanager
def opened_features(folder: AuditFolder, reading: Reading, labelled: Sample) -> Iterator[Features]:
    with ExitStack() as stack:
        scratch = {source: stack.enter_context(TemporaryFile(dir=folder.work)) for source in reading.sources}
        yield Features(folder, reading, labelled, dict(scratch))


def _split(cell: str) -> list[str]:
    return cell.split("\n") if cell else []
