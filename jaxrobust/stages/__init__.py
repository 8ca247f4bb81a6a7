"""A search is a list of stages, each a pure function from one state to the next."""

from jaxrobust.stages.bandit import Bandit, Setting
from jaxrobust.stages.presets import PRESETS
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import RunAttack, Stage

__all__ = ["PRESETS", "Among", "Bandit", "Round", "RunAttack", "Setting", "Stage"]
