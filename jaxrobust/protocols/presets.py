"""How much effort each preset of `evaluate` spends, and where."""

from typing import NamedTuple


class Round(NamedTuple):
    """One round of the race. Its jobs go to the (row, target) pairs that are nearest to falling.

    Attributes:
        steps: The steps of each job.
        share: How many pairs take part, for each surviving row.
        variants: Each pair gets one job for each: a smoothing, and a first step in units of eps.
        everyone: Whether every row's best pair takes part, however it ranks.
    """

    steps: int
    share: float
    variants: tuple[tuple[float, float], ...]
    everyone: bool = False


class Preset(NamedTuple):
    """An untargeted opening, a look at each target, the race, and a black-box ending.

    Attributes:
        opening: The steps of the untargeted search that every correct row gets.
        targets: The most classes that a row is steered towards.
        scouting: The steps that each of those gets.
        rounds: The race.
        black_box_share: The share of the survivors that the last stage takes.
        queries: Its queries for each of them.
    """

    opening: int
    targets: int
    scouting: int
    rounds: tuple[Round, ...]
    black_box_share: float
    queries: int

    def minimum_effort(self, targets: int) -> int:
        """The gradient steps that every survivor has had, if it has so many targets."""
        raced = sum(r.steps * len(r.variants) for r in self.rounds if r.everyone)
        return self.opening + (targets > 1) * targets * self.scouting + raced


PRESETS = {
    "quick": Preset(10, 3, 5, (Round(20, 0.5, ((0.1, 1.0),)),), 0, 0),
    "standard": Preset(
        opening=10,
        targets=9,
        scouting=8,
        rounds=(
            Round(30, 1.5, ((0.1, 1.0),), everyone=True),
            Round(60, 0.5, ((0.05, 1.0), (0.2, 1.0))),
            Round(150, 0.25, ((0.03, 1.0), (0.1, 1.0), (0.3, 1.0))),
            Round(300, 0.08, ((0.03, 1.0), (0.1, 1.0), (0.3, 1.0))),
        ),
        black_box_share=0.1,
        queries=500,
    ),
    "thorough": Preset(
        opening=30,
        targets=19,
        scouting=30,
        rounds=(
            Round(100, 3, ((0.03, 1.0), (0.1, 1.0), (0.3, 1.0)), everyone=True),
            Round(300, 2, ((0.03, 1.0), (0.1, 1.0), (0.3, 1.0)) * 2, everyone=True),
            Round(1000, 1, ((0.03, 1.0), (0.1, 1.0), (0.3, 1.0)) * 2),
        ),
        black_box_share=0.5,
        queries=5000,
    ),
}
