"""The outputs that a proof has to rule out, and by how much the bounds do."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrobust.arrays import AnyArray
from jaxrobust.certificates.propagation import Enclosure, at_once
from jaxrobust.certificates.ranges import inner, relative_error


class Unsafe(NamedTuple):
    """Outputs are unsafe if they meet every condition of some clause.

    A condition is `direction . outputs >= limit`. Its margin is the limit less that product, so a
    positive lower bound on the margin rules out the condition, and with it the clause.
    """

    directions: Float[AnyArray, "conditions outputs"]
    limits: Float[AnyArray, " conditions"]
    clauses: Int[AnyArray, " conditions"]

    @staticmethod
    def other_than(label: int, classes: int) -> "Unsafe":
        """Another class ties with the label, or beats it."""
        directions = np.delete(np.eye(classes, dtype=np.float32), label, axis=0)
        directions[:, label] = -1
        return Unsafe(directions, np.zeros(classes - 1, np.float32), np.arange(classes - 1))

    def margin(self, margins: Array) -> Array:
        """From one margin for each condition, that of the clause which is least ruled out."""
        return jnp.min(self.of_clause(margins))

    def of_clause(self, margins: Array) -> Array:
        """For each condition, the best margin in its clause. NaN rules nothing out."""
        known = jnp.where(jnp.isnan(margins), -jnp.inf, margins)
        return jax.ops.segment_max(known, self.clauses, len(known))[self.clauses]


class Margins(NamedTuple):
    """Each condition's margin at the region's centre, less rounding, and a bound on its fall."""

    at_centre: Array
    fall: Array

    @property
    def least(self) -> Array:
        """A lower bound over the region. Rounding cannot change the sign of a difference."""
        return self.at_centre - self.fall


def margins(enclosure: Enclosure, unsafe: Unsafe) -> Margins:
    """The conditions are folded into the last layer, and bounded as a whole."""
    output = enclosure.network.output
    outputs = enclosure.ranges[output]

    def bound(direction: Array, limit: Array) -> Margins:
        size = inner(jnp.abs(direction), outputs.magnitude) + jnp.abs(limit)
        at_centre = limit - inner(direction, outputs.centre) - relative_error(direction.size) * size
        return Margins(at_centre, enclosure.rise(output, direction))

    conditions = shaped_directions(enclosure, unsafe), unsafe.limits
    found = lax.map(lambda each: bound(*each), conditions, batch_size=at_once(enclosure.network))
    return found._replace(fall=jnp.where(enclosure.holds, found.fall, jnp.inf))


def shaped_directions(enclosure: Enclosure, unsafe: Unsafe) -> Array:
    """The directions, each in the shape and dtype of the network's output."""
    output = enclosure.network.output.aval
    return jnp.asarray(unsafe.directions, output.dtype).reshape(-1, *output.shape)
