"""Read a file that holds a single chat, for the option `--transcript`."""

import itertools
import json
from pathlib import Path

from lensport.datasets.json_files import from_inspect_log
from lensport.datasets.lines import CorpusError, read_text
from lensport.datasets.records import note_unread
from lensport.datasets.tables import Columns
from lensport.errors import InvalidRequest
from lensport.transcripts.document import ONE_AT_A_TIME, transcript_in
from lensport.transcripts.record import COLUMNS, Transcript


def read_transcript(path: Path) -> Transcript:
    """Read the chat, in the form of any of the common tools, and say which of its fields are not used."""
    try:
        transcript = transcript_in(_only_sample(path) if path.suffix.lower() == ".eval" else read_text(path))
    except InvalidRequest as error:
        raise CorpusError(path, None, str(error)) from error
    note_unread(path, transcript.ignored)
    return transcript


def _only_sample(path: Path) -> str:
    """Give the one sample of an Inspect log, as JSON."""
    samples = list(itertools.islice(from_inspect_log(path, Columns(COLUMNS)), 2))
    if len(samples) != 1:
        raise InvalidRequest(f"it holds several transcripts; {ONE_AT_A_TIME}" if samples else "it holds no samples")
    if samples[0].fault:
        raise InvalidRequest(samples[0].fault)
    return json.dumps(samples[0].value)
