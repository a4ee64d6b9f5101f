"""`analyze_many` and `activations_many`: one request for each of many inputs.

Each input is an ordinary request, made on a thread of its own. The engine batches whatever is in flight, so a bundle in
this process and a server work alike. Any thread may set `abandoned` to say that no more answers are wanted.
"""

import inspect
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lensport.client.activations import BYTES_FOR_EACH_DIMENSION, Activations
from lensport.client.analysis import collect_unless
from lensport.client.batches import in_order
from lensport.client.fields import site_ids
from lensport.client.grid import Grid
from lensport.errors import InvalidRequest, brief
from lensport_schemas.requests import ActivationsRequest

if TYPE_CHECKING:
    from lensport.client.lens import Lens

# Activations are large: a thousand tokens of an 8B model take over a gigabyte. So only this many bytes of them are
# computed ahead of the caller.
_BYTES_AHEAD = 2**29
# English has about four bytes of text in a token, and most other scripts have about three.
_BYTES_IN_A_TOKEN = 3


def grids_of(lens: "Lens", inputs: Iterable[Any], fields: dict[str, Any], abandoned: threading.Event) -> Iterator[Grid]:
    """Yield each input's grid, in order. Setting `abandoned` also stops the requests that are generating."""
    _require_several(inputs, "analyze")
    fields = _reusable(fields)
    known = inspect.signature(lens.analyze).parameters

    def ask(numbered: tuple[int, Any]) -> Grid:
        with lens.analyze(**fields | fields_of(*numbered, known, "analyze")) as analysis:
            return collect_unless(abandoned, analysis)

    return in_order(ask, enumerate(inputs), lens._connection.concurrency, abandoned)


def activations_of(
    lens: "Lens", inputs: Iterable[Any], fields: dict[str, Any], abandoned: threading.Event
) -> Iterator[Activations]:
    """Yield each input's activations, in order."""
    _require_several(inputs, "activations")
    fields = _reusable(fields)

    def request_of(numbered: tuple[int, Any]) -> dict[str, Any]:
        return fields | fields_of(*numbered, ActivationsRequest.__struct_fields__, "activations")

    def share_of_memory(numbered: tuple[int, Any]) -> float:
        try:
            return _estimated_bytes(lens, request_of(numbered)) / _BYTES_AHEAD
        except InvalidRequest:
            # The request will raise this again in its turn, after the answers that come before it.
            return 0

    return in_order(
        lambda numbered: lens.activations(**request_of(numbered)),
        enumerate(inputs),
        lens._connection.concurrency,
        abandoned,
        share=share_of_memory,
    )


def _estimated_bytes(lens: "Lens", request: dict[str, Any]) -> int:
    """Estimate the size of a request's activations, without tokenizing its input."""
    if request.get("read_positions") is not None:
        positions = np.asarray(request["read_positions"], object).size
    elif isinstance(first := request.get("read_from"), int) and first < 0:
        positions = -first
    elif request.get("input_token_ids") is not None:
        positions = np.asarray(request["input_token_ids"], object).size
    else:
        text = "".join(str(request.get(name)) for name in ("prompt", "chat", "tools"))
        positions = len(text.encode(errors="replace")) // _BYTES_IN_A_TOKEN
    given = request.get("sites")
    # Counting an iterator's sites would use them up.
    sites = lens.sites if given is None or isinstance(given, Iterator) else site_ids(given, lambda: lens.sites)
    return int(positions * len(sites) * lens.manifest["target_site"]["width"] * BYTES_FOR_EACH_DIMENSION)


def _reusable(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn iterators, such as `sites=reversed(...)`, into lists. Otherwise the first input would use them up."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in fields.items()}


def _require_several(inputs: object, method: str) -> None:
    """Refuse what can be iterated, but would give letters, keys or columns in place of inputs."""
    if isinstance(inputs, str | bytes):
        raise InvalidRequest(f"{method}_many takes several inputs; for one prompt, use {method}")
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        remedy = 'give one column, such as table["text"], or a list of dictionaries of fields'
        raise InvalidRequest(f"{method}_many can't take a whole {type(inputs).__name__}; {remedy}")


def fields_of(number: int, given: Any, known: Collection[str], method: str) -> dict[str, Any]:
    """Turn one input into fields. It is a prompt, a chat, or a dictionary of `known` fields."""
    # An entry of an Arrow column is a wrapper around its value.
    given = given.as_py() if hasattr(given, "as_py") else given
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in known]:
            raise InvalidRequest(f"input {number} has the key {brief(unknown[0])}, which is no field of {method}")
        return dict(given)
    if not isinstance(given, Iterable):
        raise InvalidRequest(f"input {number} is {brief(given)}, not a prompt, a chat or a dictionary of fields")
    return {"chat": given}
