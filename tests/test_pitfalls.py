"""Faults that users of robustness libraries have met, each with the test that rules it out."""

import ast
from pathlib import Path

import pytest

PITFALLS = {
    "logits times 1e-25": "run: tiny_logits",
    "a zero gradient in one row": "run: a_zero_or_infinite_gradient",
    "logits 200 apart": "evaluate: a_linear_model_gets_its_exact",
    "a final softmax": "inputs: a_softmax_is_named",
    "a square root at zero": "run: a_zero_or_infinite_gradient",
    "two or three classes": "evaluate: a_linear_model_gets_its_exact",
    "two BPDA stages": "gradient_tools: two_bpda_stages",
    "BPDA around a change of shape": "gradient_tools: identity_bpda_names",
    "a random flip": "gradient_tools: eot_tends_to",
    "rows that fall to different restarts": "run: more_restarts_never_lose",
    "a row alone and in a batch": "transformations: a_row_has_the_same_result",
    "an oversized step": "attacks: the_best_point_of_a_peaked_loss",
    "a target that is the label": "inputs: bad_input_is_refused",
    "L2 with a mask": "run: l2_masks_the_gradient",
    "zero or infinite eps": "run: zero_and_infinite_eps",
    "features near 300": "run: large_features",
    "standardised images": "run: per_channel_bounds",
    "a pixel at -3e-8": "run: zero_and_infinite_eps",
    "the 0-255 scale": "inputs: bad_input_is_refused",
    "examples saved as 8-bit": "run: with_levels",
    "half precision": "run: narrow_inputs",
    "one logit a row": "models: one_score_a_row",
    "labels in other forms": "inputs: other_forms",
    "BatchNorm in training mode": "inputs: bad_input_is_refused",
    "one row, and none correct": "evaluate: one_row_and_no_correct_row",
    "inputs of odd shapes": "query_attacks: inputs_of_any_shape",
    "a NumPy input that is changed": "inputs: numpy_inputs_are_never_changed",
    "a clean error attacked into being right": "evaluate: one_row_and_no_correct_row",
    "the distance to nothing": "minimum: a_constant_model",
    "a point on the boundary": "minimum: a_boundary_point",
    "one lucky draw": "run: a_lucky_draw",
    "tiny query budgets": "query_attacks: the_ledger_equals",
    "no starting point": "query_attacks: a_row_with_no_start",
}


@pytest.mark.parametrize("pitfall", PITFALLS)
def test_its_test_is_still_there(pitfall):
    module, start = PITFALLS[pitfall].split(": ")
    tree = ast.parse(Path(__file__).with_name(f"test_{module}.py").read_text(encoding="utf-8"))
    assert any(getattr(node, "name", "").startswith(f"test_{start}") for node in tree.body)
