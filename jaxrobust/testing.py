"""One-line assertions, to run whenever a wrapper, a checkpoint or the preprocessing changes.

Anything but a pass raises, because an inconclusive check has shown nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.checks.check import Check
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient.standalone import check_gradient
from jaxrobust.models.model import Model

__all__ = ["assert_fidelity", "assert_gradient"]


def assert_gradient(
    model: Model, x: ArrayLike, y: Any, *, key: PRNGKeyArray | None = None, **options: Any
) -> None:
    """Assert that `check_gradient` passes. Without a key, it probes the same places each time."""
    __tracebackhide__ = True
    _require(check_gradient(model, x, y, key=jax.random.key(0) if key is None else key, **options))


def assert_fidelity(
    model: Model, deployed: Callable[[np.ndarray], Any], x: ArrayLike, **options: Any
) -> None:
    """Assert that `check_fidelity` passes."""
    __tracebackhide__ = True
    _require(check_fidelity(model, deployed, x, **options))


def _require(check: Check) -> None:
    __tracebackhide__ = True
    if not check.passed:
        raise AssertionError(str(check))
