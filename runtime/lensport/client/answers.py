"""Turn a server's answers into typed messages, or into errors of the right kind.

Whatever goes wrong between the client and the server, such as a proxy's 502 or an answer that is cut short, is worth
trying again. It is never the request's fault.
"""

from collections.abc import Iterable, Iterator

import msgspec

from lensport.errors import InvalidRequest, LensportError, Unauthorized, Unreachable, brief, error_of
from lensport_schemas.messages import Done, Error, Message, Meta, Prompt, Token

StreamMessage = Meta | Prompt | Token | Done
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
# A proxy answers with these while the server behind it is busy, starting or down.
_GATEWAY_STATUSES = (408, 429, 502, 503, 504)
# An older server names no fault, so only these codes tell its own 503 from a proxy's.
_SERVERS_OWN_503 = ("model_unavailable", "fingerprint_mismatch")
_PROXY_REFUSALS: dict[int, type[LensportError]] = {401: Unauthorized, 403: Unauthorized, 413: InvalidRequest}


def decode_lines(lines: Iterable[bytes]) -> Iterator[StreamMessage]:
    """Decode a stream's lines. An error line is raised, and so is an end that comes before `done`."""
    message = None
    for line in (line for line in lines if line.strip()):
        try:
            message = _DECODER.decode(line)
        except ValueError as error:
            # Once a line was the protocol's, anything that is no JSON has been damaged on its way.
            if is_cut_short(line, error) or (message is not None and not isinstance(error, msgspec.ValidationError)):
                raise Unreachable("the stream broke off in the middle of a line") from error
            raise LensportError(f"the server sent a line that is not the protocol's: {error}") from error
        if isinstance(message, Error):
            raise error_of(message)
        yield message
    if not isinstance(message, Done):
        raise Unreachable("the stream ended before its `done` line")


def is_cut_short(data: bytes, error: ValueError) -> bool:
    """Say whether JSON that failed to decode is the start of an object, and not a web page or another value."""
    return not isinstance(error, msgspec.ValidationError) and data.lstrip()[:1] in (b"", b"{")


def refusal_of(url: str, status: int, body: bytes) -> LensportError:
    """Make the error that an answer with any status but 200 stands for."""
    try:
        line = msgspec.json.decode(body, type=Error)
    except ValueError:
        line = None
    # A gateway may answer in JSON too, with a `code` and a `message` of its own.
    if line and (line.fault or line.code in _SERVERS_OWN_503 or status not in _GATEWAY_STATUSES):
        return error_of(line)
    # Any failure of a server may pass, except for 501 Not Implemented.
    passing = status in _GATEWAY_STATUSES or (status >= 500 and status != 501)
    kind = Unreachable if passing else _PROXY_REFUSALS.get(status, LensportError)
    return kind(f"{url} answered {status}: {brief(body.decode(errors='replace'))}")
