"""The rules of spending, which are set before a run, and the record of what was spent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from jaxrobust.arrays import count, setting
from jaxrobust.errors import InputError

Purpose = Literal["clean", "search", "rejected", "repeat", "retry", "confirmation"]
PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
Unit = Literal["rows", "batches"]


@dataclass(frozen=True, kw_only=True)
class QueryPolicy:
    """How queries are sent and limited, beyond the budget for each example.

    Attributes:
        total: A limit on all queries together, canaries included.
        unit: What `total` counts: `"rows"`, or `"batches"` for an endpoint that charges by the
            call. The budget for each example always counts its rows.
        batch_size: The most rows in one call.
        confirm: Whether a success is sent once more, where the budget allows. A random oracle's
            always is, and the budget for that is kept back.
        retries: How often a failed call is made again, before the run stops with what it has.
        backoff: The seconds before the first retry. Each further wait is twice as long.
        rate_limit: The most queries a second, in `unit`. It slows the run, and stops nothing.
        time_limit: The seconds after which no call is started.
        canaries: How many fixed inputs are sent at the start, now and then, and at the end, to see
            whether the target has changed. They belong to no example.
        canary_every: The rounds of queries between two such looks.
    """

    total: int | None = None
    unit: Unit = "rows"
    batch_size: int = 256
    confirm: bool = True
    retries: int = 4
    backoff: float = 0.05
    rate_limit: float | None = None
    time_limit: float | None = None
    canaries: int = 8
    canary_every: int = 100

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise InputError(f"unit must be one of {get_args(Unit)}: got {self.unit!r}.")
        lowest = {"total": 0, "batch_size": 1, "retries": 0, "canaries": 0, "canary_every": 1}
        for name, low in lowest.items():
            if (value := getattr(self, name)) is not None or name != "total":
                object.__setattr__(self, name, int(count(value, name, low)))
        setting(self.backoff, "backoff")
        for name, least in (("rate_limit", 1e-6), ("time_limit", 0.0)):
            if (value := getattr(self, name)) is not None:
                setting(value, name, least)


@dataclass(frozen=True)
class Ledger:
    """Every input that was sent to the model, whether or not an answer came back.

    Attributes:
        budget: The limit for each example.
        by_purpose: Each example's queries, under `"clean"`, `"search"`, `"rejected"` (the endpoint
            refused it, or a candidate from a surrogate failed), `"repeat"`, `"retry"` and
            `"confirmation"`.
        overhead: The queries that belong to no example: canaries, and in compiled code the idle
            slots of a batch.
        calls: How many calls were made from Python, or `None` for compiled code.
    """

    budget: int
    by_purpose: Mapping[str, np.ndarray]
    overhead: int
    calls: int | None

    @property
    def total(self) -> np.ndarray:
        """Each example's queries."""
        return np.sum(list(self.by_purpose.values()), axis=0)
