"""The attacks behind each preset of `evaluate`."""

from typing import NamedTuple

from jaxrobust.attacks.pgd import PGD
from jaxrobust.engine.campaign import Campaign


class Preset(NamedTuple):
    """The steps and restarts of a search."""

    steps: int
    restarts: int


PRESETS = {"quick": Preset(20, 1), "standard": Preset(100, 3), "thorough": Preset(200, 20)}


def run_preset(campaign: Campaign, preset: Preset, eot_samples: int, adapt: bool) -> None:
    """Attack the survivors."""
    attack = PGD(*preset, loss=campaign.task.loss, eot_samples=eot_samples)
    campaign.attack("search", attack, campaign.survivors)
