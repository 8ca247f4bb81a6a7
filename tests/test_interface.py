"""The public names. A released one is never removed or renamed."""

import inspect

import jaxrobust as jrb
from jaxrobust import attacks

PUBLIC = """
evaluate estimate minimum_perturbation audit compare sweep tune evaluate_queries evaluate_transfer
load verify measure Measurement Estimate UnionMeasurement
from_function from_nnx from_linen from_equinox from_torch from_art from_foolbox from_numpy Model
from_onnx Detector Oracle QueryPolicy
Threat Linf L2 L1 L0 PerRow
Targeted Regression MultiLabel TopK Segmentation Goal cross_entropy log_odds margin dlr
run FGSM PGD APGD MIM FMN DDN SigmaZero TableSearch RadiusSearch Square NES SPSA
CoordinateDifferences RandomNoise RayS HopSkipJump
find_obstacles Obstacle repair bpda differentiable_jpeg eot central_differences
check_gradient check_fidelity gradient_errors masking_ladder Check Verdict testing
AttackResult Status Report EvaluationReport UnionReport MinimumPerturbationReport
AuditReport SweepReport QueryReport TransferReport Comparison Ledger
InputError NotReportableError use_cpu_cores
"""


def test_the_public_names_are_these():
    assert sorted(jrb.__all__) == sorted(PUBLIC.split())
    bases = {"Answer", "Attack", "GradientAttack", "Probe", "QueryAttack"}
    assert set(attacks.__all__) - set(jrb.__all__) == bases


def test_shared_arguments_come_in_one_order_and_a_key_is_given_by_name():
    order = ["attack", "grid", "model", "oracle", "surrogates", "threat", "x", "y"]
    for function in filter(inspect.isfunction, (getattr(jrb, name) for name in jrb.__all__)):
        parameters = inspect.signature(function).parameters.values()
        leading = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.name in order]
        assert leading == sorted(leading, key=order.index)
        assert all(p.kind == p.KEYWORD_ONLY for p in parameters if p.name == "key")
