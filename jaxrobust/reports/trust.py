"""Whether to trust a figure and why, for a reader who does not know the checks by name."""

from collections.abc import Sequence

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.reports.document import Field, counted, joined

_REASONS = {
    "the gradient agrees with the model's outputs": ("gradient",),
    "more steps and restarts add little": ("more_steps", "more_restarts"),
    "more draws of the randomness add little": ("eot",),
    "a black-box attack does no better": ("black_box",),
    "a transfer attack does no better": ("transfer",),
    "the attack succeeds when given far more room": ("huge_budget",),
    "the deployed system gives the same answers": ("fidelity",),
    "the target did not change during the run": ("canaries",),
    "every row got its whole budget": ("completion",),
    "the distances do not cluster at zero": ("near_zero",),
}
"""What it means that these checks all passed."""

_OPTIONAL = {
    "fidelity": "a comparison with the deployed system",
    "transfer": "a transfer attack",
    "binarization": "the binarization test",
}

_GO_ON = "Run it again with more time. Given the same folder=, it goes on from where it stopped."


def verdict_fields(checks: Sequence[Check], unfinished: str, doubt: str) -> list[Field]:
    """The verdict, and for a withheld figure its first cause and the one next step."""
    warning = [("Warning", doubt)] * bool(doubt)
    blocking = [check for check in checks if check.withholds]
    if not (blocking or unfinished):
        return [("Verdict", _support(checks)), *warning]
    failed = [check for check in blocking if check.verdict == Verdict.FAIL]
    if unfinished and not failed:
        verdict = f"WITHHELD. The run is unfinished. {unfinished}"
        return [("Verdict", verdict), ("Next", _GO_ON), *warning]
    first = (failed or blocking)[0]  # Checks come in the order in which one fault causes others.
    return [
        ("Verdict", f"WITHHELD. {_objections(blocking)}{unfinished}".strip()),
        ("Why", first.finding),
        *[("Next", first.next_step)] * bool(first.next_step),
        *warning,
    ]


def _support(checks: Sequence[Check]) -> str:
    passed = {check.name for check in checks if check.passed}
    reasons = [words for words, names in _REASONS.items() if passed.issuperset(names)]
    text = f"REPORTABLE. {counted(len(passed), 'check')} passed" if passed else "REPORTABLE"
    text += f": {joined(reasons)}." if reasons else "."
    unsure = [check.name for check in checks if check.verdict == Verdict.INCONCLUSIVE]
    text += f" Inconclusive, but not required: {', '.join(map(repr, unsure))}." * bool(unsure)
    left_out = [check.name for check in checks if check.verdict == Verdict.SKIPPED]
    named = [_OPTIONAL.get(name, f"the check {name!r}") for name in left_out]
    return text + f" Not run: {', '.join(named)}." * bool(named)


def _objections(blocking: Sequence[Check]) -> str:
    """What became of the checks that stand in the way. Those not run are the least of it."""
    endings = {Verdict.FAIL: "failed", Verdict.INCONCLUSIVE: "had too little evidence"}
    text = ""
    for verdict, ending in endings.items():
        if names := [check.name for check in blocking if check.verdict == verdict]:
            text += f"The check{'s' * (len(names) > 1)} {joined(map(repr, names))} {ending}. "
    return text or f"{counted(len(blocking), 'required check')} did not run. "
