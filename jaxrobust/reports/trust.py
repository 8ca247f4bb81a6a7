"""Whether to trust a figure and why, for a reader who does not know the checks by name."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.reports.document import Field, counted, joined
from jaxrobust.reports.parts import clean_rows
from jaxrobust.statistics import lower_bound

_REASONS = {
    "the gradient agrees with the model's outputs": ("gradient",),
    "the surrogate predicts the model": ("surrogate",),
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
    "boundary": "a test at the decision boundary",
}

_ODD_ENDINGS = {
    Status.ZERO_GRADIENT: "had a zero gradient at most steps",
    Status.NON_FINITE: "met a NaN or infinite loss or gradient",
    Status.UNVERIFIED: "seemed to flip, but held when scored again",
    Status.INVALID_INPUT: "had an input or a label that is not valid",
    Status.NO_START: "gave the attack no point to start from",
    Status.CUT_SHORT: "did not get the whole search",
}

_CHANCE_LEVEL = 0.01
"""How often a model that only guesses may pass for one that does better."""

_EXACT = (
    "REPORTABLE. Every correct row was flipped, and each example was verified on the model as "
    "given, so no stronger attack could change the figure."
)
_GO_ON = "Run it again with more time. With folder=, each call goes on from where the last stopped."


def verdict_fields(
    checks: Sequence[Check], unfinished: str, doubt: str, *, is_exact: bool
) -> list[Field]:
    """The verdict, and for a withheld figure its first cause and the one next step.

    Args:
        checks: The report's checks.
        unfinished: Why the run stopped early, if it did.
        doubt: A warning about the labels, if there is one.
        is_exact: Whether no attack could do more, so that no test of its strength is missed.
    """
    warning = [("Warning", doubt)] * bool(doubt)
    blocking = [check for check in checks if check.withholds]
    if not (blocking or unfinished):
        return [("Verdict", _EXACT if is_exact else _support(checks)), *warning]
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


def doubt_about_labels(examples: AttackResult, labels: np.ndarray | None) -> str:
    """A warning if no row is right, or if a classifier with these labels only guesses."""
    advice = "Check the labels, their order and the preprocessing."
    correct = clean_rows(examples)
    scored = int(np.sum(examples.clean_correct | (examples.status == Status.CLEAN_ERROR)))
    if not correct:
        return f"No row was correct. {advice}" * bool(scored)
    if labels is None or not scored:
        return ""
    classes = max(int(np.max(labels)) + 1, 2)
    # A few rows prove nothing either way, so accuracy that is nearer to perfect gets no remark.
    near_perfect = 2 * correct / scored >= 1 + 1 / classes
    if near_perfect or lower_bound(correct, scored, _CHANCE_LEVEL) > 1 / classes:
        return ""
    return (
        f"Clean accuracy is at chance, as far as these rows show: {round(correct, 1):,} of "
        f"{scored:,}, where guessing among {classes:,} classes gets {scored / classes:,.1f}. "
        + advice
    )


def endings_in_short(examples: AttackResult) -> list[Field]:
    """One note on the rows whose search did not end in the ordinary way."""
    said = " ".join(words for _, words in _odd_endings(examples))
    return [("Note", said)] * bool(said)


def endings_in_full(examples: AttackResult) -> list[Field]:
    """A note on each such ending, with what to do about it."""
    return [("Note", f"{words} For each: {s.message}") for s, words in _odd_endings(examples)]


def _odd_endings(examples: AttackResult) -> Iterator[tuple[Status, str]]:
    for status, words in _ODD_ENDINGS.items():
        if count := int(np.sum(examples.status == status)):
            yield status, f"{counted(count, 'row')} {words} (Status.{status.name})."


def _support(checks: Sequence[Check]) -> str:
    def kinds(verdict: Verdict) -> list[str]:
        """A union has each check once for each threat, whose number follows the name."""
        names = (check.name.split(" (")[0] for check in checks if check.verdict == verdict)
        return list(dict.fromkeys(names))

    unsure, left_out = kinds(Verdict.INCONCLUSIVE), kinds(Verdict.SKIPPED)
    passed = set(kinds(Verdict.PASS)) - {*unsure, *left_out}
    reasons = [words for words, names in _REASONS.items() if passed.issuperset(names)]
    if any(check.evidence.get("bpda_stages") for check in checks):
        reasons = [words.replace("the model's", "the BPDA surrogate's") for words in reasons]
    elif "surrogate" in passed or any(check.evidence.get("of_search_model") for check in checks):
        reasons = [words.replace("the model's", "the search model's") for words in reasons]
    named = [_OPTIONAL[name] for name in left_out if name in _OPTIONAL]
    if others := [name for name in left_out if name not in _OPTIONAL]:
        named.append(f"the {_checks_named(others)}")
    return (
        f"REPORTABLE. {counted(sum(check.passed for check in checks), 'check')} passed"
        + (f": {joined(reasons)}." if reasons else ".")
        + f" Inconclusive, but not required: {', '.join(map(repr, unsure))}." * bool(unsure)
        + f" Not run: {', '.join(named)}." * bool(named)
    )


def _objections(blocking: Sequence[Check]) -> str:
    """What became of the checks that stand in the way. Those not run are the least of it."""
    endings = {Verdict.FAIL: "failed", Verdict.INCONCLUSIVE: "had too little evidence"}
    text = ""
    for verdict, ending in endings.items():
        if names := [check.name for check in blocking if check.verdict == verdict]:
            text += f"The {_checks_named(names)} {ending}. "
    return text or f"{counted(len(blocking), 'required check')} did not run. "


def _checks_named(names: Sequence[str]) -> str:
    return f"check{'s' * (len(names) > 1)} {joined(map(repr, names))}"
