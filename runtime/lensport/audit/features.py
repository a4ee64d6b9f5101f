"""Read back what the first pass saved, a batch at a time: each record's words and its mean residuals."""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from scipy import sparse

from lensport.audit.folder import AuditFolder, batches_in
from lensport.audit.passes import ReadingPass
from lensport.audit.samples import Sample
from lensport.backend.buffers import Floats, Ints

# Residuals that differ by less than this share of their largest entry are taken to differ only by rounding.
_ROUNDING = 1e-5


class Features:
    """The words and residuals of the labelled records, which stay on the disk.

    A *source* of words is a mode, or the text itself. The shuffles read each source many times. So the words are
    numbered once, as they are met, and each batch's numbers go to that source's file in `scratch`.

    Attributes:
        reading: The settings of the pass that saved them.
        sample: The labelled records that could be read.
    """

    def __init__(
        self, folder: AuditFolder, reading: ReadingPass, labelled: Sample, scratch: dict[str, IO[bytes]]
    ) -> None:
        self.reading = reading
        self._folder = folder
        self._scratch = scratch
        self._numbers: dict[str, int] = {}
        self._spellings = Counter[str]()
        self._batch_count = 0
        tokens = np.zeros(len(labelled), np.int64)
        for places, columns in self._rows(labelled, ["tokens", *scratch]):
            tokens[places] = columns["tokens"]
            self._batch_count += 1
            for source, file in scratch.items():
                pickle.dump((labelled.records[places], *self._numbered(columns[source], source)), file)
        self.sample = labelled[tokens > 0]
        self._tokens = tokens[tokens > 0]

    @property
    def word_count(self) -> int:
        """The number of different words in all the sources together."""
        return len(self._numbers)

    def spellings(self) -> list[str]:
        """Spell each word as the first mode most often does, or in lower case if that mode never shows it."""
        words = list(self._numbers)
        # The commonest spelling comes last, and so replaces the others.
        for spelling, _ in sorted(self._spellings.items(), key=lambda item: item[::-1]):
            words[self._numbers[spelling.casefold()]] = spelling
        return words

    def tokens(self, sample: Sample) -> Ints:
        """Give the number of each record's tokens that were read."""
        return self._tokens[np.searchsorted(self.sample.records, sample.records)]

    def presence(self, source: str, sample: Sample) -> Iterator[tuple[Ints, sparse.csr_array]]:
        """Yield batches of a sample's places, each with a `[batch, words]` matrix of the words that it holds."""
        file = self._scratch[source]
        file.seek(0)
        for _ in range(self._batch_count):
            records, words, ends = pickle.load(file)
            rows, places = sample.find(records)
            if len(rows):
                ones = np.ones(len(words), np.float32)
                yield places, sparse.csr_array((ones, words, ends), shape=(len(records), self.word_count))[rows]

    def residuals(self, sample: Sample, site: int) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of a sample's places, each with its mean residuals `[batch, width]` at one site."""
        name = self.reading.sites[site]
        for places, columns in self._rows(sample, [name]):
            yield places, np.stack([np.frombuffer(cell, np.float32) for cell in columns[name]])

    def all_alike(self, sample: Sample) -> bool:
        """Say whether the records' residuals differ by no more than rounding, which leaves nothing to learn."""
        first = None
        for _, batch in self.residuals(sample, len(self.reading.sites) - 1):
            first = batch[0] if first is None else first
            if np.abs(batch - first).max() > _ROUNDING * np.abs(first).max():
                return False
        return True

    def differences_by_site(self, sample: Sample) -> Floats:
        """Give how much more often each site shows each word in the positive records, `[words, sites]`."""
        sites = len(self.reading.sites)
        mode = self.reading.modes[0]
        # The first axis is the label: negative, and then positive.
        counts = np.zeros((2, self.word_count, sites), np.int32)
        for places, columns in self._rows(sample, [mode, "word_sites"]):
            records = zip(sample.positive[places], columns[mode], columns["word_sites"], strict=True)
            for positive, words, bits in records:
                numbers = [self._numbers[word.casefold()] for word in _split(words)]
                packed = np.frombuffer(bits, np.uint8).reshape(len(numbers), self.reading.bytes_a_word)
                counts[int(positive), numbers] += np.unpackbits(packed, axis=1, count=sites, bitorder="little")
        return np.asarray(counts[1] / sample.positive.sum() - counts[0] / (~sample.positive).sum(), np.float32)

    def _numbered(self, cells: Sequence[str], source: str) -> tuple[np.ndarray, np.ndarray]:
        """Turn a batch's words into the indices and the index pointers of a CSR matrix."""
        rows = [_split(cell) for cell in cells]
        numbers = self._numbers
        if source == self.reading.modes[0]:
            self._spellings.update(word for row in rows for word in row)
        words = [numbers.setdefault(word.casefold(), len(numbers)) for row in rows for word in row]
        return np.array(words, np.int32), np.cumsum([0, *map(len, rows)], dtype=np.int32)

    def _rows(self, sample: Sample, names: list[str]) -> Iterator[tuple[Ints, dict[str, list[Any]]]]:
        """Yield batches of the sample's records that were not skipped: their places in it, and these columns."""
        for batch in batches_in(self._folder.readings, ["record", *names]):
            batch = batch.drop_null()
            rows, places = sample.find(batch["record"].to_numpy())
            if len(rows):
                yield places, batch.select(names).take(rows).to_pydict()


@contextmanager
def opened_features(folder: AuditFolder, reading: ReadingPass, labelled: Sample) -> Iterator[Features]:
    """Give the `Features` of an audit's folder, and remove their scratch files afterwards."""
    with ExitStack() as stack:
        scratch = {source: stack.enter_context(TemporaryFile(dir=folder.work)) for source in reading.sources}
        yield Features(folder, reading, labelled, dict(scratch))


def _split(cell: str) -> list[str]:
    return cell.split("\n") if cell else []
