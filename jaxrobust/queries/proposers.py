"""Sources of points to query: an ask-and-tell attack, or candidates made on surrogates."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import take_rows, where_rows, widen
from jaxrobust.attacks.base import Probe
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.core.slots import first_state, next_state, submitted
from jaxrobust.runtime.devices import host_device
from jaxrobust.threats.base import Threat
from jaxrobust.threats.per_row import Limits

_CHUNK = 64


class Proposer(Protocol):
    """Keeps one point ready for each row.

    Attributes:
        points: The point to send next.
        feasible: Whether it is within the threat.
        distance: Its distance from the clean input.
        exhausted: Whether the row has nothing left to try.
        candidates: Whether a point that fails is a rejected candidate, rather than a search step.
    """

    points: np.ndarray
    feasible: np.ndarray
    distance: np.ndarray
    exhausted: np.ndarray
    candidates: bool

    def tell(self, rows: np.ndarray, loss: np.ndarray, met: np.ndarray) -> None:
        """Take the answers for the points of `rows`, and make their next ones ready."""


class AttackProposer:
    """Steps an attack for all rows, in chunks of one compiled shape."""

    candidates = False

    def __init__(
        self, attack: QueryAttack, threat: Threat, x: np.ndarray, limits: Limits, key: PRNGKeyArray
    ) -> None:
        n, self._size = len(x), min(len(x), _CHUNK)
        self.points, self.distance = np.array(x), np.zeros(n, np.float32)
        self.feasible, self.exhausted = np.zeros(n, bool), np.zeros(n, bool)
        # Every row's state lasts for the whole run, so it is kept out of an accelerator's memory.
        host = host_device()
        self._shared, key = jax.device_put(((attack, threat), key), host)
        self._chunks: list[Any] = []
        for start in range(0, n, self._size):
            ids = np.minimum(np.arange(start, start + self._size, dtype=np.int32), n - 1)
            own = jax.device_put(take_rows((x, limits), ids), host)
            carry, ready = _begin(*self._shared, *own, ids, key)
            self._chunks.append((own, carry))
            self._publish(start, ready)

    def tell(self, rows: np.ndarray, loss: np.ndarray, met: np.ndarray) -> None:
        """Advance the rows that were answered."""
        for chunk in np.unique(rows // self._size):
            mine = rows // self._size == chunk
            told = (
                np.zeros(self._size, bool),
                np.zeros(self._size, np.float32),
                np.zeros(self._size, bool),
            )
            for array, values in zip(told, (True, loss[mine], met[mine]), strict=True):
                array[rows[mine] % self._size] = values
            own, carry = self._chunks[chunk]
            carry, ready = _advance(*self._shared, *own, carry, *told)
            self._chunks[chunk] = own, carry
            self._publish(chunk * self._size, ready)

    def _publish(self, start: int, ready: tuple[Array, ...]) -> None:
        for array, values in zip((self.points, self.feasible, self.distance), ready, strict=True):
            array[start : start + self._size] = np.asarray(values)[: len(array) - start]


def _ready(
    attack: QueryAttack, threat: Threat, clean: Array, limits: Limits, state: Any
) -> tuple[Array, ...]:
    points = submitted(attack, threat, jax.vmap(attack.ask)(state), clean, limits)
    feasible = threat.map(type(threat).contains, limits, widen(points), widen(clean))
    return points, feasible, threat.map(type(threat).norm, limits, widen(points) - widen(clean))


@jax.jit
def _begin(
    attack: QueryAttack, threat: Threat, clean: Array, limits: Limits, ids: Array, key: PRNGKeyArray
) -> Any:
    state, _ = first_state(attack, threat, key, clean, limits, ids, 0)
    return (state, jnp.zeros_like(ids)), _ready(attack, threat, clean, limits, state)


@jax.jit
def _advance(
    attack: QueryAttack,
    threat: Threat,
    clean: Array,
    limits: Limits,
    carry: tuple[Any, Array],
    told: Array,
    loss: Array,
    met: Array,
) -> Any:
    state, index = carry
    origin = widen(clean)
    probe = Probe(index, loss.astype(origin.dtype), jnp.zeros((len(clean), 0)), met)
    stepped = next_state(attack, threat, state, probe, origin, limits)
    state, index = where_rows(told, (stepped, index + 1), carry)
    return (state, index), _ready(attack, threat, clean, limits, state)


class CandidateProposer:
    """Sends each row's candidates, in a fixed order or in the order that has been paying off.

    Adaptively, rows begin with different recipes. Each then takes, of those it has not tried, the
    recipe with the best record on the target so far, over all rows.

    Attributes:
        sent: Which candidates were sent, of shape (recipes, rows).
        last_sent: Which was each row's last, in the same shape.
    """

    candidates = True

    def __init__(self, points: np.ndarray, distance: np.ndarray, adaptive: bool) -> None:
        recipes, n = distance.shape
        self._all, self._adaptive = (points, distance), adaptive
        self.sent, self._wins = np.zeros((recipes, n), bool), np.zeros(recipes)
        self.last_sent = self.sent.copy()
        self._choice = np.arange(n) % recipes if adaptive else np.zeros(n, int)
        self.feasible, self.exhausted = np.ones(n, bool), np.zeros(n, bool)
        self._spent = self.sent.copy()
        self.points, self.distance = take_rows(self._all, (self._choice, np.arange(n)))

    def tell(self, rows: np.ndarray, loss: np.ndarray, met: np.ndarray) -> None:
        """Move each answered row on to its next candidate."""
        self.sent[self._choice[rows], rows] = True
        self.last_sent[:, rows] = np.arange(len(self.sent))[:, None] == self._choice[rows]
        # Two recipes can give the same point, which is not worth paying for twice.
        same = self._all[0][:, rows] == self.points[rows]
        self._spent[:, rows] |= same.all(axis=tuple(range(2, same.ndim)))
        np.add.at(self._wins, self._choice[rows], met)
        record = (self._wins + 1) / (self.sent.sum(1) + 2) if self._adaptive else 0 * self._wins
        self._choice[rows] = np.where(self._spent[:, rows], -1, record[:, None]).argmax(0)
        self.exhausted[rows] = self._spent[:, rows].all(0)
        self.points[rows], self.distance[rows] = take_rows(self._all, (self._choice[rows], rows))
