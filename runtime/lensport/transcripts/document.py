"""Read one transcript that has a file to itself, or that was pasted into the viewer."""

import json
from typing import Any

from lensport.errors import InvalidRequest, first_line
from lensport.transcripts.encoded import decoded
from lensport.transcripts.messages import is_message
from lensport.transcripts.record import CHAT_COLUMNS, COLUMNS, REQUESTS, Transcript, column_among, input_in

ONE_AT_A_TIME = "give one of them, or read them all with `lensport scan`"


def transcript_in(text: str) -> Transcript:
    """Parse a text that is one record, a list of messages, or JSON Lines with a message on each line."""
    content = _content(text.lstrip("\ufeff").strip())
    # An Inspect log keeps its transcripts in `samples`.
    if isinstance(content, dict) and isinstance(content.get("samples"), list):
        content = content["samples"]
    if isinstance(content, list) and content and all(_is_record(each) for each in content):
        if len(content) > 1:
            raise InvalidRequest(f"it holds {len(content)} transcripts; {ONE_AT_A_TIME}")
        content = content[0]
    if isinstance(content, dict) and is_message(content):
        content = [content]
    found = input_in(content) if _is_record(content) or isinstance(content, list | str) else None
    if not isinstance(found, Transcript):
        raise InvalidRequest("it holds no chat: give a list of messages, or an object with `messages`")
    return found


def _is_record(value: Any) -> bool:
    if not isinstance(value, dict) or (is_message(value) and not column_among(value, CHAT_COLUMNS)):
        return False
    return column_among(value, (*COLUMNS, *REQUESTS, "input")) is not None


def _content(text: str) -> Any:
    """Parse the text as one value, or failing that as JSON Lines."""
    try:
        return decoded(text, "the transcript")
    except InvalidRequest:
        pass
    try:
        # If the first line is not a whole object, this is no JSON Lines, and the error should be about the whole text.
        lines = text.split("\n") if text.partition("\n")[0].rstrip().endswith("}") else [text]
        return [json.loads(line) for line in lines if line.strip()]
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"it is not JSON: {first_line(error)}") from error
