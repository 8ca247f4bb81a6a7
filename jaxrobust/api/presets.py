"""How much effort each preset of `evaluate` spends, and where."""

from typing import NamedTuple

from jaxrobust.attacks.pgd import Start


class Variant(NamedTuple):
    """One way to run PGD. The fields are its arguments."""

    smoothing: float
    step_size: float = 2.0
    start: Start = "uniform"


# Long smoothed steps find the widest basin from any start, so restarting them adds little. Short
# steps from a corner stay in the basin where they began, so restarts explore.
SHARP, SMOOTH, BLURRED = Variant(0.03), Variant(0.1), Variant(0.4)
LOCAL, LOCAL_SMOOTH = Variant(0.005, 0.3, "boundary"), Variant(0.03, 0.3, "boundary")


class Round(NamedTuple):
    """One round of the race. Its jobs go to the (row, target) pairs that are nearest to falling.

    Attributes:
        steps: The steps of each job.
        share: The most pairs that take part, for each surviving row.
        variants: Each pair gets one job of each.
        restarts: The restarts of each job.
        everyone: Whether every row's best pair takes part, however it ranks.
    """

    steps: int
    share: float
    variants: tuple[Variant, ...]
    restarts: int = 1
    everyone: bool = False


class Preset(NamedTuple):
    """An untargeted opening, a look at each target, the race, and a black-box ending.

    Attributes:
        opening: The steps of the untargeted search that every correct row gets.
        targets: The most classes that a row is steered towards.
        scouting: The steps that each of those gets.
        rounds: The race.
        reach: A pair leaves the race once it is further from falling than this many times the
            most that any pair's result moved in the last round.
        black_box_share: The share of the survivors that the last stage takes.
        queries: Its queries for each of them. While it flips rows, it runs again on twice as many.
    """

    opening: int
    targets: int
    scouting: int
    rounds: tuple[Round, ...]
    reach: float
    black_box_share: float
    queries: int

    def minimum_effort(self, targets: int) -> int:
        """The gradient steps that every survivor has had, if it has so many targets."""
        raced = sum(r.steps * r.restarts * len(r.variants) for r in self.rounds if r.everyone)
        return self.opening + (targets > 1) * targets * self.scouting + raced


PRESETS = {
    "quick": Preset(
        opening=10,
        targets=3,
        scouting=5,
        rounds=(Round(20, 0.5, (SMOOTH,)),),
        reach=1,
        black_box_share=0,
        queries=0,
    ),
    "standard": Preset(
        opening=10,
        targets=9,
        scouting=8,
        rounds=(
            Round(30, 1.5, (SMOOTH,), everyone=True),
            Round(60, 0.5, (SHARP, BLURRED)),
            Round(100, 0.25, (SMOOTH, LOCAL_SMOOTH)),
            Round(60, 0.08, (LOCAL, LOCAL_SMOOTH), restarts=8),
        ),
        reach=2,
        black_box_share=0.1,
        queries=500,
    ),
    "thorough": Preset(
        opening=30,
        targets=19,
        scouting=30,
        rounds=(
            Round(100, 4, (SHARP, SMOOTH, BLURRED), everyone=True),
            Round(100, 2, (SHARP, LOCAL, LOCAL_SMOOTH), restarts=16),
            Round(100, 1.5, (LOCAL, LOCAL_SMOOTH), restarts=64),
        ),
        reach=4,
        black_box_share=0.5,
        queries=5000,
    ),
}
