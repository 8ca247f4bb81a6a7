"""One kind of model, and an adapter for NumPy and for each JAX framework."""

from jaxrobust.models.equinox import from_equinox
from jaxrobust.models.flax import from_linen, from_nnx
from jaxrobust.models.host import from_numpy
from jaxrobust.models.model import Model, from_function

__all__ = [
    "Model",
    "from_equinox",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_numpy",
]
