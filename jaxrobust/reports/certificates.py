"""What has been proved of each row."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrobust.reports.document import joined


class ProofMethod(enum.IntEnum):
    """The ways to bound a row, from the cheapest up."""

    NONE = 0
    INTERVAL = 1
    CROWN = 2
    SLOPES = 3
    SPLITTING = 4


_WORDS = {
    ProofMethod.INTERVAL: "intervals",
    ProofMethod.CROWN: "CROWN",
    ProofMethod.SLOPES: "optimised slopes",
    ProofMethod.SPLITTING: "splitting",
}


@dataclass(frozen=True, eq=False, repr=False)
class Certificates:
    """The rows on which no input within the threat can change a right prediction.

    Attributes:
        margin: For each row, a lower bound on its label's logit less any other, over the threat.
            It is minus infinity where nothing is known.
        method: For each row, the strongest that was tried: 1 for intervals, 2 for CROWN, 3 for
            optimised slopes and 4 for splitting. It is 0 for a row that was not bounded.
        note: Why rows were left without a bound or with only a weak one, or `""`.
        out_of_time: Whether a time limit left some rows untried.
    """

    margin: np.ndarray
    method: np.ndarray
    note: str = ""
    out_of_time: bool = False

    @property
    def certified(self) -> np.ndarray:
        """A flag for each row."""
        return self.margin > 0

    @property
    def accuracy(self) -> float:
        """The share of all rows that are certified."""
        return float(self.certified.mean())

    @property
    def counts(self) -> dict[str, int]:
        """How many rows each method certified, of those that no cheaper one did."""
        proved = self.method[self.certified]
        return {words: int(np.sum(proved == method)) for method, words in _WORDS.items()}

    def by_method(self) -> str:
        """Those counts, in words."""
        parts = [f"{count:,} by {words}" for words, count in self.counts.items() if count]
        return joined(parts) if parts else ""

    def __repr__(self) -> str:
        how = f": {self.by_method()}" if self.certified.any() else ""
        count = f"{self.certified.sum():,} of {len(self.margin):,}"
        return f"{count} rows are certified{how}. {self.note}".strip()

    @staticmethod
    def none(rows: int, note: str = "") -> "Certificates":
        """Those of rows that have not been bounded."""
        return Certificates(np.full(rows, -np.inf), np.zeros(rows, np.int32), note)


def under_every(parts: Sequence[Certificates | None], given: np.ndarray) -> Certificates | None:
    """Those of a union, from each threat's on the rows that it was `given`."""
    known = [part for part in parts if part is not None]
    if not known:
        return None
    margins = np.full(given.shape, -np.inf)
    methods = np.zeros(given.shape, np.int32)
    for index, (part, rows) in enumerate(zip(parts, given, strict=True)):
        if part is not None:
            margins[index, rows] = part.margin
            methods[index, rows] = part.method
    note = " ".join(dict.fromkeys(part.note for part in known if part.note))
    return Certificates(margins.min(0), methods.max(0), note, any(p.out_of_time for p in known))
