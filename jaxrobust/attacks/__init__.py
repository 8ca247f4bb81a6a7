"""Attacks, one paper to a file. Each describes the search for one example; the core runs it."""

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.base import Attack, GradientAttack, Probe
from jaxrobust.attacks.coordinates import CoordinateDifferences
from jaxrobust.attacks.ddn import DDN
from jaxrobust.attacks.fab import FAB
from jaxrobust.attacks.fgsm import FGSM
from jaxrobust.attacks.fmn import FMN
from jaxrobust.attacks.hop_skip_jump import HopSkipJump
from jaxrobust.attacks.mim import MIM
from jaxrobust.attacks.nes import NES
from jaxrobust.attacks.noise import RandomNoise
from jaxrobust.attacks.pgd import PGD
from jaxrobust.attacks.query import Answer, QueryAttack
from jaxrobust.attacks.radius_search import RadiusSearch
from jaxrobust.attacks.rays import RayS
from jaxrobust.attacks.shor import Shor
from jaxrobust.attacks.sigma_zero import SigmaZero
from jaxrobust.attacks.spsa import SPSA
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.table_search import TableSearch

__all__ = [
    "APGD",
    "DDN",
    "FAB",
    "FGSM",
    "FMN",
    "MIM",
    "NES",
    "PGD",
    "SPSA",
    "Answer",
    "Attack",
    "CoordinateDifferences",
    "GradientAttack",
    "HopSkipJump",
    "Probe",
    "QueryAttack",
    "RadiusSearch",
    "RandomNoise",
    "RayS",
    "Shor",
    "SigmaZero",
    "Square",
    "TableSearch",
]
