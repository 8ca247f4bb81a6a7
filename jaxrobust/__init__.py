"""jaxrobust tells you whether a robustness number can be trusted."""

from jaxrobust import testing
from jaxrobust.attacks import FGSM, PGD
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
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.threats import L2, Linf, Threat
