"""The one loop behind every attack, and the verification after it."""

from jaxrobust.engine.devices import use_cpu_cores
from jaxrobust.engine.result import AttackResult, Status
from jaxrobust.engine.run import run

__all__ = ["AttackResult", "Status", "run", "use_cpu_cores"]
