"""The result of `certify_smoothed`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxrobust.reports.document import Document, counted
from jaxrobust.reports.figures import axes_or_new, legend, literal
from jaxrobust.reports.screen import one_screen

_SIGMAS = (0.0, 0.5, 1.0, 2.0, 3.0)


@dataclass(frozen=True, eq=False, repr=False)
class SmoothedCertificates:
    """Radii of the smoothed classifier, which answers with the model's likeliest class under noise.

    They say nothing of the model itself, on an input without noise.

    Attributes:
        radius: For each row, an L2 radius within which the smoothed classifier is right. It is 0
            where that abstains or is wrong.
        draws: How many noisy copies of each row the model scored.
        sigma: The standard deviation of the noise.
        alpha: For each row, the chance that its radius is too large.
        asked: The one radius that was asked about, if any. Each row then stopped as soon as that
            was decided, so its own radius holds but may be far too small.
    """

    radius: np.ndarray
    draws: np.ndarray
    sigma: float
    alpha: float
    asked: float | None = None

    def accuracy_at(self, radius: ArrayLike) -> Any:
        """The share of all rows that are certified at a radius, or at each of an array of them."""
        ordered = np.sort(self.radius[self.radius > 0])
        return (len(ordered) - np.searchsorted(ordered, np.asarray(radius))) / len(self.radius)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Zero and each radius at which the certified accuracy drops, and the accuracy there."""
        radii = np.union1d(0.0, self.radius)
        return radii, self.accuracy_at(radii)

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Draw that curve on Matplotlib axes, and return those."""
        axes = axes_or_new(axes)
        radii, accuracy = self.curve()
        name = literal(label or f"sigma {self.sigma:g}")
        axes.step([*radii, radii[-1]], [*(100 * accuracy), 0], where="pre", label=name)
        axes.set(
            title="Certified accuracy of the smoothed classifier",
            xlabel="L2 radius",
            ylabel="Accuracy (%)",
            ylim=(0, 100),
        )
        return legend(axes)

    def __repr__(self) -> str:
        radii = [self.sigma * each for each in _SIGMAS] if self.asked is None else [self.asked]
        shares = ", ".join(f"{self.accuracy_at(radius):.2%} at {radius:g}" for radius in radii)
        scope = (
            "The smoothed classifier, and not the model itself: its likeliest class under Gaussian "
            f"noise of sigma {self.sigma:g}. Each row's radius is too large with a chance of at "
            f"most {self.alpha:g}."
        )
        cost = (
            f"{counted(len(self.radius), 'row')}, with {self.draws.mean():,.0f} draws on average."
        )
        fields = [("Certified", f"By L2 radius: {shares}."), ("Holds for", scope), ("Rows", cost)]
        return one_screen(Document("", fields))
