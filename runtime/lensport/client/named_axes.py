"""Results as xarray datasets, whose axes have names and labels.

xarray is an extra, so it is imported only when it is used.
"""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lensport.errors import LensportError

if TYPE_CHECKING:
    import xarray

    from lensport.client.activations import Activations
    from lensport.client.grid import Grid

_TOP_AXES = ("position", "site", "mode", "rank")
_PIN_AXES = ("position", "site", "mode", "pin")


def grid_dataset(grid: "Grid", pin_texts: list[str]) -> "xarray.Dataset":
    """Build the dataset of `Grid.to_xarray`.

    Positions that were not read are left out, so that their placeholders can't spoil a mean or a plot.
    """
    meta = grid.meta
    read = [row for row, token in enumerate(grid.tokens) if token.results or token.probes or token.concepts]
    tokens = [grid.tokens[row] for row in read]
    coordinates = {
        "position": np.array([token.position for token in tokens], np.int64),
        "token": ("position", _texts([token.text for token in tokens])),
        "token_id": ("position", grid.token_ids[read]),
        "generated": ("position", np.array([token.generated for token in tokens], np.bool_)),
    }
    arrays: dict[str, tuple[tuple[str, ...], NDArray[Any]]] = {}
    if grid.was_read.any():
        coordinates |= {"site": _site_labels(meta.sites), "mode": meta.modes}
        coordinates["rank"] = np.arange(1, grid.top_ids.shape[-1] + 1)
        arrays["top_texts"] = (_TOP_AXES, _top_texts(grid))
        arrays["top_ids"] = (_TOP_AXES, grid.top_ids)
        arrays["top_logits"] = (_TOP_AXES, grid.top_logits)
        if grid.request.get("logprobs"):
            arrays["top_logprobs"] = (_TOP_AXES, grid.top_logprobs)
    if grid.was_read.any() and pin_texts:
        coordinates |= {"pin": _texts(pin_texts), "pin_id": ("pin", grid.request["pinned_token_ids"])}
        arrays["pinned_ranks"] = (_PIN_AXES, grid.pinned_ranks)
        arrays["pinned_logits"] = (_PIN_AXES, grid.pinned_logits)
        if grid.request.get("logprobs"):
            arrays["pinned_logprobs"] = (_PIN_AXES, grid.pinned_logprobs)
    if grid.request.get("probes"):
        coordinates |= {"site": _site_labels(meta.sites), "probe": np.arange(grid.probes.shape[-1])}
        arrays["probes"] = (("position", "site", "probe"), grid.probes)
    if meta.concepts:
        coordinates |= {"concept_site": _site_labels(meta.concept_sites or []), "concept": _texts(meta.concepts)}
        arrays["concepts"] = (("position", "concept_site", "concept"), grid.concepts)
    provenance = {
        "model": meta.model_repo,
        "revision": meta.model_revision,
        "bundle_digest": meta.bundle_digest,
        "lens": meta.lens,
        "completion": grid.completion,
    }
    variables = {name: (axes, array[read]) for name, (axes, array) in arrays.items()}
    return _dataset(variables, coordinates, {name: value for name, value in provenance.items() if value is not None})


def activations_dataset(found: "Activations") -> "xarray.Dataset":
    """Build the dataset of `Activations.to_xarray`."""
    axes = ("position", "site", "width")
    coordinates = {
        "position": found.positions,
        "token_id": ("position", found.token_ids[found.positions]),
        "site": _site_labels(found.sites),
    }
    return _dataset({"residuals": (axes, found.residuals), "projections": (axes, found.projections)}, coordinates, {})


def _dataset(variables: dict[str, Any], coordinates: dict[str, Any], attributes: dict[str, str]) -> "xarray.Dataset":
    try:
        import xarray
    except ModuleNotFoundError as error:
        raise LensportError("to_xarray needs xarray: pip install 'lensport[notebook]'") from error
    return xarray.Dataset(variables, coordinates, attributes)


def _site_labels(sites: list[str]) -> NDArray[Any]:
    """Give the blocks' numbers, which plot as an axis. If another server names its sites otherwise, the names stay."""
    blocks = [int(found[1]) for site in sites if (found := re.fullmatch(r"block\.(\d+)\.post", site))]
    return np.array(blocks, np.int64) if len(blocks) == len(sites) else _texts(sites)


def _top_texts(grid: "Grid") -> NDArray[np.object_]:
    texts = {entry.id: entry.text for token in grid.tokens for result in token.results for entry in result.top}
    return _texts([texts.get(token_id, "") for token_id in grid.top_ids.ravel().tolist()]).reshape(grid.top_ids.shape)


def _texts(texts: list[str]) -> NDArray[np.object_]:
    """Keep texts as Python objects. NumPy's fixed-width strings would drop a token's trailing NUL characters."""
    return np.array(texts, object)
