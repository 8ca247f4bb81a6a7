"""The presets of `minimum_perturbation`, which depend on the norm."""

from functools import partial

from jaxrobust.attacks import DDN, FMN, RadiusSearch, SigmaZero, TableSearch
from jaxrobust.attacks.base import Attack
from jaxrobust.stages.presets import smooth
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import Stage
from jaxrobust.threats import L0, L1, L2, Threat

_EFFORTS = {"quick": 0.25, "standard": 1.0, "thorough": 5.0}
"""What each preset multiplies the steps by."""


def minimum_norm_attack(threat: Threat, steps: int) -> Attack:
    """The attack of choice for the norm."""
    return (SigmaZero if isinstance(threat, L0) else FMN)(steps, smoothing=0.1)


def minimum_presets(threat: Threat) -> dict[str, list[Stage]]:
    """A short run towards each likely class, long ones towards the nearest, and a last polish."""
    return {name: _stages(threat, effort) for name, effort in _EFFORTS.items()}


def _stages(threat: Threat, effort: float) -> list[Stage]:
    def scaled(count: int) -> int:
        return max(round(effort * count), 1)

    sparse, descend = isinstance(threat, L0), partial(minimum_norm_attack, threat)
    untargeted = partial(Round, targets=0, each=1)
    refine = partial(Round, targets=1, each=1, warm=True)
    steps, runs = (60, 8) if isinstance(threat, L1) else (40, 12)
    radius_search = RadiusSearch(smooth(steps), scaled(runs))
    polish = FMN(scaled(200), step_size=0.1, growth=0.01, smoothing=0.01)
    on_table = RadiusSearch(TableSearch(2), scaled(60))
    return [
        untargeted("untargeted", descend(scaled(200))),
        Round("each likely class", descend(scaled(50)), targets=9, each=9),
        Round("nearest classes", descend(scaled(600 if sparse else 300)), each=2),
        *[untargeted("DDN", DDN(scaled(200), smoothing=0.1))] * isinstance(threat, L2),
        *[refine("radius search", radius_search)] * (not sparse),
        refine(
            "small steps from the best point", FMN(scaled(200), smoothing=0.1) if sparse else polish
        ),
        untargeted("radius search from eps", radius_search, among=Among.SURVIVORS),
        *[Round("table: radius search", on_table, targets=9, each=9)] * threat.is_table,
    ]
