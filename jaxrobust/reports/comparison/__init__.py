"""`compare`: models by threats on one frozen set of examples, as a paper's table."""

from jaxrobust.reports.comparison.result import Comparison, Gap, compare

__all__ = ["Comparison", "Gap", "compare"]
