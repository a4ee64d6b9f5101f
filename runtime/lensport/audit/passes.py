"""The audit's two passes over the records. Each is a scan's task, so it resumes and runs on Ray as a scan does.

The first reads every record, and knows nothing of the labels. The second scores the held-out records with the concepts
that were learned from the others, just as `scan` will.
"""

import codecs
from collections import defaultdict
from collections.abc import Mapping

import msgspec
import numpy as np

from lensport.audit.cells import CellReader, Shown
from lensport.backend.buffers import ceil_div
from lensport.client.lens import Lens
from lensport.datasets.reading import Answer, Rows, TokenizedRecord
from lensport.datasets.records import Record
from lensport.datasets.scan_part import RECORDS
from lensport.errors import BadBundle
from lensport_schemas.requests import Concept, Mode

TEXT = "text"
# An excerpt has this many tokens on each side of the highest score, which is about a paragraph.
_EXCERPT_TOKENS = 120


class ReadingPass(msgspec.Struct, frozen=True, kw_only=True):
    """The first pass, which saves each record's words and its mean residual at each site.

    A record's row has a column of words for each mode and one for its own text, with one word on each line. The column
    `word_sites` has a row of bits for each word of the first mode, which says at which sites it shows. Each site has a
    column with the bytes of the float32 mean.

    Attributes:
        sites: The sites to read.
        modes: The modes to read. The first one's words are those that the audit reports.
        lens: The name of the bundle's lens.
        max_rank: A cell shows its top words down to this rank.
        roles: The roles whose messages are read, or None for every token.
        position_0: Whether the first position is read.
    """

    sites: list[str]
    modes: list[Mode]
    lens: str | None
    max_rank: int
    roles: list[str] | None
    position_0: bool

    @property
    def bytes_a_word(self) -> int:
        """The size of one word's row in `word_sites`, which has a bit for each site."""
        return ceil_div(len(self.sites), 8)

    @property
    def sources(self) -> list[str]:
        """Where a record's words come from: each mode, and the text itself."""
        return [*self.modes, TEXT]

    def tables(self) -> Mapping[str, Mapping[str, str]]:
        columns = {"record": "int64", "skipped": "string", "tokens": "int32", **dict.fromkeys(self.sources, "string")}
        return {RECORDS: columns | dict.fromkeys(["word_sites", *self.sites], "binary")}

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer:
        reader = CellReader(lens)
        request = tokens.request() | {"sites": self.sites, "lens": self.lens}
        shown = reader.top_words(request | {"modes": self.modes, "top_k": self.max_rank})
        # The logit lens may read a site that this lens lacks, and the activations' route would refuse that.
        means = reader.mean_residuals(request | {"lens": None})
        if len(reader.digests) > 1:
            raise BadBundle(f"the server's bundle changed during the audit, between the digests {reader.digests}")
        words = [_words_of(shown[mode]) for mode in self.modes] + [_words_of(_own_text(tokens))]
        word_sites = b"".join(sites.to_bytes(self.bytes_a_word, "little") for sites in words[0].values())
        row = (tokens.record.number, None, len(tokens.positions), *map("\n".join, words), word_sites)
        return Answer({RECORDS: [(*row, *(mean.tobytes() for mean in means))]}, reader.digests.pop())

    def skipped(self, record: Record, reason: str) -> Rows:
        row = {"record": record.number, "skipped": reason}
        return {RECORDS: [tuple(map(row.get, self.tables()[RECORDS]))]}


class Excerpt(msgspec.Struct, frozen=True):
    """The tokens around a record's highest score, for the report.

    Attributes:
        texts: Each token's text.
        roles: The role of each token's message.
        scores: Each token's score, or None if it was not read.
        peak: The place in these lists of the highest score.
        cut_before: Whether the record has more tokens before these.
        cut_after: Whether it has more after them.
    """

    texts: list[str]
    roles: list[str | None]
    scores: list[float | None]
    peak: int
    cut_before: bool
    cut_after: bool


class ScoringPass(msgspec.Struct, frozen=True, kw_only=True):
    """The second pass, which saves a row for each record and concept, with the highest score and an excerpt.

    `held_out` is a hash of the numbers of the records to score, so that another split never resumes this one's results.
    """

    concepts: list[Concept]
    lens: str | None
    roles: list[str] | None
    held_out: str
    position_0: bool = False

    def tables(self) -> Mapping[str, Mapping[str, str]]:
        columns = {"record": "int64", "skipped": "string", "concept": "string", "score": "float64"}
        return {RECORDS: columns | {"excerpt": "string"}}

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer:
        sites = sorted({site for concept in self.concepts for site in concept.sites or []})
        fields = {"concepts": self.concepts, "concept_sites": sites, "lens": self.lens, **tokens.request()}
        grid = lens.analyze(sites=[], max_new_tokens=0, **fields).collect()
        # A position's score is its best site's. `fmax` passes over the NaN of a site at which a concept is not scored.
        by_concept = np.fmax.reduce(grid.concepts, axis=1).T
        rows = []
        for concept, scores in zip(self.concepts, by_concept, strict=True):
            excerpt = msgspec.json.encode(_excerpt(tokens, scores)).decode()
            rows.append((tokens.record.number, None, concept.name, round(float(np.nanmax(scores)), 4), excerpt))
        return Answer({RECORDS: rows}, grid.meta.bundle_digest)

    def skipped(self, record: Record, reason: str) -> Rows:
        return {RECORDS: [(record.number, reason, None, None, None)]}


def _words_of(shown: Shown) -> Shown:
    """Merge tokens that differ only in case and white space into one word, spelled as most sites spell it."""
    sites: Shown = defaultdict(int)
    spellings: dict[str, str] = {}
    # The spelling that most sites show comes last, and so replaces the others.
    for text, own in sorted(shown.items(), key=lambda item: (item[1].bit_count(), item[0])):
        if spelling := " ".join(text.split()):
            sites[spelling.casefold()] |= own
            spellings[spelling.casefold()] = spelling
    return {spellings[word]: own for word, own in sites.items()}


def _own_text(tokens: TokenizedRecord) -> Shown:
    """Give the words of the text itself: every token up to the last one read, whatever its role.

    Tokens that are only part of a character all have the same text, so they go by their ids.
    """
    seen = zip(tokens.token_ids[: tokens.positions[-1] + 1], tokens.texts, strict=False)
    return {f"#{token_id}" if "\ufffd" in text else text: 0 for token_id, text in seen}


def _excerpt(tokens: TokenizedRecord, scores: np.ndarray) -> Excerpt:
    """Cut out the tokens around the highest of `scores`, which run up to the last position that was read."""
    peak = int(np.nanargmax(scores))
    read = set(tokens.positions)
    shown = range(max(0, peak - _EXCERPT_TOKENS), min(len(tokens.texts), peak + _EXCERPT_TOKENS + 1))
    # A character that is split over several tokens goes to the last of them.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return Excerpt(
        texts=[decoder.decode(spelling) for spelling in tokens.spellings[shown.start : shown.stop]],
        roles=tokens.roles[shown.start : shown.stop],
        scores=[round(float(scores[position]), 2) if position in read else None for position in shown],
        peak=peak - shown.start,
        cut_before=shown.start > 0,
        cut_after=shown.stop < len(tokens.texts),
    )
