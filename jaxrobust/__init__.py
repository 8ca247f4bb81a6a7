"""jaxrobust tells you whether a robustness number can be trusted."""

from jaxrobust import testing
from jaxrobust.attacks import (
    APGD,
    FGSM,
    MIM,
    NES,
    PGD,
    SPSA,
    CoordinateDifferences,
    HopSkipJump,
    RandomNoise,
    RayS,
    Square,
)
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient import check_gradient, gradient_errors
from jaxrobust.checks.ladder import masking_ladder
from jaxrobust.engine import AttackResult, Status, run, use_cpu_cores
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.gradients import bpda, central_differences, eot
from jaxrobust.models import (
    Model,
    from_art,
    from_equinox,
    from_foolbox,
    from_function,
    from_linen,
    from_nnx,
    from_numpy,
    from_torch,
)
from jaxrobust.objectives import Goal, Targeted, cross_entropy, dlr, log_odds, margin
from jaxrobust.protocols.evaluate import evaluate
from jaxrobust.protocols.queries import evaluate_queries
from jaxrobust.protocols.transfer import evaluate_transfer
from jaxrobust.queries.ledger import Ledger, QueryPolicy
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.queries import QueryReport, TransferReport
from jaxrobust.reports.report import Report
from jaxrobust.threats import L1, L2, Linf, Threat

__all__ = [
    "APGD",
    "FGSM",
    "L1",
    "L2",
    "MIM",
    "NES",
    "PGD",
    "SPSA",
    "AttackResult",
    "Check",
    "CoordinateDifferences",
    "EvaluationReport",
    "Goal",
    "HopSkipJump",
    "InputError",
    "Ledger",
    "Linf",
    "Model",
    "NotReportableError",
    "Oracle",
    "QueryPolicy",
    "QueryReport",
    "RandomNoise",
    "RayS",
    "Report",
    "Square",
    "Status",
    "Targeted",
    "Threat",
    "TransferReport",
    "Verdict",
    "bpda",
    "central_differences",
    "check_fidelity",
    "check_gradient",
    "cross_entropy",
    "dlr",
    "eot",
    "evaluate",
    "evaluate_queries",
    "evaluate_transfer",
    "from_art",
    "from_equinox",
    "from_foolbox",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_numpy",
    "from_torch",
    "gradient_errors",
    "log_odds",
    "margin",
    "masking_ladder",
    "run",
    "testing",
    "use_cpu_cores",
]
