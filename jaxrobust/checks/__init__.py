"""Whether a number can be trusted: pure measurements, and the verdicts drawn from them."""

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.sanity import SanityCheck

__all__ = ["Check", "SanityCheck", "Verdict"]
