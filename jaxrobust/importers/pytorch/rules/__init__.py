"""ATen operators in JAX.

A rule is listed under an operator's name, or under "name.overload" where overloads differ. Its
parameters are the operator's, in order. An operator with no rule goes through PyTorch's own
decomposition of it, so only the basic and the costly ones are here.
"""

import functools
import inspect
from typing import Any

from jaxrobust.importers.pytorch import operators
from jaxrobust.importers.pytorch.graph import Rule
from jaxrobust.importers.pytorch.rules import (
    draws,
    elementwise,
    indexing,
    layers,
    reductions,
    resampling,
    shapes,
)

_TABLES = (draws, elementwise, indexing, layers, reductions, resampling, shapes)
RULES: dict[str, Rule] = {name: rule for table in _TABLES for name, rule in table.RULES.items()}

_signature = functools.cache(inspect.signature)


def find_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> Rule | None:
    """The rule for a call of an operator, if there is one that takes its arguments."""
    name = operators.plain_name(func)
    if func.namespace != "aten":
        name = f"{func.namespace}::{name}"
    rule = RULES.get(f"{name}.{func._overloadname}", RULES.get(name))
    try:
        return (
            rule
            if rule and _signature(rule).bind(None, *args, **operators.settings(kwargs))
            else None
        )
    except TypeError:
        return None
