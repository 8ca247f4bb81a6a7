"""Every combination of an attack's settings."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.base import Attack, require_attack
from jaxrobust.errors import InputError

A = TypeVar("A", bound=Attack)


def grid(attack: A, **values: Iterable[Any]) -> A:
    """The attack at every combination of some settings, stacked for `vmap` or `lax.map`.

    The last setting varies fastest. For a range of radii, map over eps as well, and build the
    threat inside.

    Args:
        attack: Gives every other setting.
        **values: Maps the name of each setting to its values.

    Examples:
        >>> import jaxrobust as jrb
        >>> attacks = jrb.grid(jrb.PGD(), steps=[10, 20], step_size=[0.25, 0.5])
        >>> attacks.steps.tolist(), attacks.step_size.tolist()
        ([10, 10, 20, 20], [0.25, 0.5, 0.25, 0.5])
    """
    require_attack(attack)
    if not values:
        raise InputError("grid needs a setting and its values, as in grid(attack, steps=[10, 40]).")
    if "eps" in values:
        raise InputError("eps is the threat's. Map over it, and build the threat inside.")
    settings = combinations(values)
    attacks = [attack.replace(**setting) for setting in settings]
    structures: list[Any] = [jax.tree.structure(each) for each in attacks]
    for setting, structure in zip(settings, structures, strict=True):
        if structure != structures[0]:
            raise InputError(
                f"{settings[0]} and {setting} need different programs, and cannot be stacked. Only "
                "numbers and starts can vary in a grid. Loop over the rest, or use jrb.sweep."
            )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *attacks)


def combinations(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each way to take one value for every name."""
    lists = [_listed(name, each) for name, each in values.items()]
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*lists)]


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values) or not (listed := list(values)):
        raise InputError(f"grid[{name!r}] must be a list of one or more values: got {values!r}.")
    return listed
