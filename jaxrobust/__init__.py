"""jaxrobust tells you whether a robustness number can be trusted."""

from jaxrobust import testing
from jaxrobust.api.audit import audit
from jaxrobust.api.certify import certify, output_bounds
from jaxrobust.api.estimate import Estimate, estimate
from jaxrobust.api.evaluate import evaluate
from jaxrobust.api.masking_ladder import masking_ladder
from jaxrobust.api.measure import measure
from jaxrobust.api.minimum import minimum_perturbation
from jaxrobust.api.perturb import perturb
from jaxrobust.api.queries import evaluate_queries
from jaxrobust.api.run import run
from jaxrobust.api.smoothed import certify_smoothed
from jaxrobust.api.sweep import sweep
from jaxrobust.api.transfer import evaluate_transfer
from jaxrobust.api.tune import tune
from jaxrobust.api.verify import verify
from jaxrobust.attacks import (
    APGD,
    DDN,
    FAB,
    FGSM,
    FMN,
    MIM,
    NES,
    PGD,
    SPSA,
    CoordinateDifferences,
    HopSkipJump,
    RadiusSearch,
    RandomNoise,
    RayS,
    Shor,
    SigmaZero,
    Square,
    TableSearch,
)
from jaxrobust.attacks.grid import grid
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient.errors import gradient_errors
from jaxrobust.checks.gradient.standalone import check_gradient
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError, NotReportableError
from jaxrobust.host.detector import Detector
from jaxrobust.host.measurement import Measurement, UnionMeasurement
from jaxrobust.importers.bpda import bpda
from jaxrobust.importers.onnx.model import from_onnx
from jaxrobust.importers.wrappers import from_art, from_foolbox, from_torch
from jaxrobust.models import (
    Model,
    from_equinox,
    from_function,
    from_linen,
    from_nnx,
    from_numpy,
)
from jaxrobust.objectives import (
    Goal,
    MultiLabel,
    Regression,
    Segmentation,
    Targeted,
    TopK,
    cross_entropy,
    dlr,
    log_odds,
    margin,
)
from jaxrobust.queries.ledger import Ledger, QueryPolicy
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.audit import AuditReport
from jaxrobust.reports.certificates import Certificates
from jaxrobust.reports.comparison import Comparison, compare
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.loading import load
from jaxrobust.reports.minimum import MinimumPerturbationReport
from jaxrobust.reports.queries import QueryReport, TransferReport
from jaxrobust.reports.report import Report
from jaxrobust.reports.smoothed import SmoothedCertificates
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.reports.union import UnionReport
from jaxrobust.runtime.devices import use_cpu_cores
from jaxrobust.runtime.memory import share_memory
from jaxrobust.threats import L0, L1, L2, Linf, PerRow, Threat
from jaxrobust.transforms import central_differences, eot
from jaxrobust.transforms.jpeg import differentiable_jpeg
from jaxrobust.transforms.repairs import Obstacle, find_obstacles, repair

share_memory()

__all__ = [
    "APGD",
    "DDN",
    "FAB",
    "FGSM",
    "FMN",
    "L0",
    "L1",
    "L2",
    "MIM",
    "NES",
    "PGD",
    "SPSA",
    "AttackResult",
    "AuditReport",
    "Certificates",
    "Check",
    "Comparison",
    "CoordinateDifferences",
    "Detector",
    "Estimate",
    "EvaluationReport",
    "Goal",
    "HopSkipJump",
    "InputError",
    "Ledger",
    "Linf",
    "Measurement",
    "MinimumPerturbationReport",
    "Model",
    "MultiLabel",
    "NotReportableError",
    "Obstacle",
    "Oracle",
    "PerRow",
    "QueryPolicy",
    "QueryReport",
    "RadiusSearch",
    "RandomNoise",
    "RayS",
    "Regression",
    "Report",
    "Segmentation",
    "Shor",
    "SigmaZero",
    "SmoothedCertificates",
    "Square",
    "Status",
    "SweepReport",
    "TableSearch",
    "Targeted",
    "Threat",
    "TopK",
    "TransferReport",
    "UnionMeasurement",
    "UnionReport",
    "Verdict",
    "audit",
    "bpda",
    "central_differences",
    "certify",
    "certify_smoothed",
    "check_fidelity",
    "check_gradient",
    "compare",
    "cross_entropy",
    "differentiable_jpeg",
    "dlr",
    "eot",
    "estimate",
    "evaluate",
    "evaluate_queries",
    "evaluate_transfer",
    "find_obstacles",
    "from_art",
    "from_equinox",
    "from_foolbox",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_numpy",
    "from_onnx",
    "from_torch",
    "gradient_errors",
    "grid",
    "load",
    "log_odds",
    "margin",
    "masking_ladder",
    "measure",
    "minimum_perturbation",
    "output_bounds",
    "perturb",
    "repair",
    "run",
    "sweep",
    "testing",
    "tune",
    "use_cpu_cores",
    "verify",
]
