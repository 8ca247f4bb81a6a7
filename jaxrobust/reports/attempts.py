"""The attacks that a report lists, in words and as a table."""

from collections.abc import Sequence

from jaxrobust.core.records import Attempt
from jaxrobust.reports.document import Table, counted, listed

_EFFORT = {"steps": "step", "restarts": "restart"}


def method(attempt: Attempt) -> str:
    """The attack's name. A check that searches in a way of its own has only its stage's."""
    return attempt.attack.replace(
        "check: from the boundary", "a search along the decision boundary"
    )


def in_words(attempt: Attempt) -> str:
    """An attack as a paper would name it, such as `PGD (100 steps)`."""
    settings = attempt.settings
    sizes = [counted(settings[k], noun) for k, noun in _EFFORT.items() if settings.get(k, 1) != 1]
    sizes += ["1 step"] * (settings.get("steps") == 1)
    sizes += [f"{settings['queries']:,} queries"] if "queries" in settings else []
    return method(attempt) + f" ({', '.join(sizes)})" * bool(sizes)


def attack_table(attempts: Sequence[Attempt]) -> Table:
    """Each attack with what it found and cost. Those of checks in a wider threat are marked."""
    header = "stage", "rows attacked", "flipped", "newly flipped", "forwards", "backwards"
    rows = [
        (
            each.name + " [outside the threat]" * each.outside_threat,
            *(each.rows, each.flips, each.new_flips, each.cost.forwards, each.cost.backwards),
        )
        for each in attempts
    ]
    notes = [
        "A test of the attack, with more room than the threat allows. Its flips do not count. "
        * each.outside_threat
        + f"{method(each)}{' ' * (method(each) != each.attack)}({listed(each.settings.items())})"
        for each in attempts
    ]
    return Table("Attacks, in the order in which they ran", header, rows, notes)
