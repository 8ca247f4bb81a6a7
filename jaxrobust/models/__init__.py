"""One kind of model, and an adapter for each framework."""

from jaxrobust.models.equinox import from_equinox
from jaxrobust.models.flax import from_linen, from_nnx
from jaxrobust.models.host import from_numpy
from jaxrobust.models.model import Model, from_function
from jaxrobust.models.wrappers import from_art, from_foolbox, from_torch

__all__ = [
    "Model",
    "from_art",
    "from_equinox",
    "from_foolbox",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_numpy",
    "from_torch",
]
