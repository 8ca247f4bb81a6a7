# For mypy alone. The same records hold JAX arrays on a device and NumPy arrays on the host, which
# jaxtyping's own `Array` would refuse.
from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Any, TypeAlias

__all__ = ["Array", "ArrayLike", "Bool", "Float", "Int", "PRNGKeyArray", "PyTree"]

Array: TypeAlias = Any
ArrayLike: TypeAlias = Any
PRNGKeyArray: TypeAlias = Any
PyTree: TypeAlias = Any
