"""Read a language model's layers through the Jacobian lens and the logit lens.

These names, with the types of `lensport_schemas`, are the public interface. Submodules are not.
"""

from lensport.client.analysis import Analysis
from lensport.client.grid import Grid
from lensport.client.lens import Activations, Lens, open
from lensport.errors import LensportError
from lensport.server.app import create_app

__all__ = ["Activations", "Analysis", "Grid", "Lens", "LensportError", "create_app", "open"]
