"""Attacks, one paper to a file. Each describes the search for one example; the engine runs it."""

from jaxrobust.attacks.base import Attack, GradientAttack, Probe
from jaxrobust.attacks.fgsm import FGSM
from jaxrobust.attacks.pgd import PGD

__all__ = ["FGSM", "PGD", "Attack", "GradientAttack", "Probe"]
