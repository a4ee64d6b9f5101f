"""Read a language model's layers through the Jacobian lens and the logit lens.

These names, with the types of `lensport_schemas`, are the public interface. Submodules are not.
"""

from importlib import metadata as _metadata

from lensport.building import export, fit
from lensport.client.activations import Activations
from lensport.client.analysis import Analysis
from lensport.client.asynchronous import AsyncAnalysis, AsyncLens, open_async
from lensport.client.controls import Controls
from lensport.client.grid import Grid
from lensport.client.lens import Lens
from lensport.client.opening import open
from lensport.client.patching_map import PatchingMap
from lensport.errors import LensportError
from lensport.server.app import create_app

__all__ = [
    "Activations",
    "Analysis",
    "AsyncAnalysis",
    "AsyncLens",
    "Controls",
    "Grid",
    "Lens",
    "LensportError",
    "PatchingMap",
    "create_app",
    "export",
    "fit",
    "open",
    "open_async",
]
__version__ = _metadata.version("lensport")
