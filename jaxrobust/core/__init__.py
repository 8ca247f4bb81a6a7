"""The one loop behind every attack, and the verification after it."""

from jaxrobust.core.devices import use_cpu_cores
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.run import run

__all__ = ["AttackResult", "Status", "run", "use_cpu_cores"]
