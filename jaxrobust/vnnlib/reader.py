"""What a VNN-LIB file says is unsafe: cases, each a box of inputs and conditions on the outputs."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.vnnlib.syntax import Form, PropertyError, commands, read_text

MOST_CASES = 10_000
MOST_ENTRIES = 20_000_000
"""The bounds and coefficients of all the cases together."""
_VARIABLE = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_IGNORED = ("check-sat", "exit", "get-model", "set-info", "set-logic", "set-option")
_COMPARISONS = ("<=", ">=", "<", ">", "=")
_LARGEST = float(np.finfo(np.float32).max)
_ONE = ""

Sum = dict[str, float]
"""The coefficient of each variable, and under `_ONE` the constant."""


class Case(NamedTuple):
    """An input from `low` to `high` is unsafe if `directions @ outputs >= limits` in every row."""

    low: np.ndarray
    high: np.ndarray
    directions: np.ndarray
    limits: np.ndarray


class Property(NamedTuple):
    """How many variables of each kind were declared, and the cases whose boxes are not empty."""

    inputs: int
    outputs: int
    cases: list[Case]


class _Inequality(NamedTuple):
    """The sum of some multiples of variables is at least `limit`, or above it if `strict`."""

    coefficients: Sum
    limit: float
    strict: bool


Alternatives = list[list[_Inequality]]
"""A formula that holds if all the inequalities of any one entry do."""


def read_property(path: Path) -> Property:
    """Read a file, or say at which line it is malformed or goes beyond what is supported."""
    text = read_text(path)
    try:
        return _Reader().read(text)
    except PropertyError as error:
        raise InputError(f"{path}, {error}") from None


class _Reader:
    """Keeps the line on which each variable was declared."""

    def __init__(self) -> None:
        self.declared: dict[str, int] = {}

    def read(self, text: str) -> Property:
        asserted: list[Form] = []
        for command in commands(text):
            if command.head in ("declare-const", "declare-fun"):
                self._declare(command)
            elif command.head == "assert" and len(command.arguments) == 1:
                asserted += command.arguments
            elif command.head not in _IGNORED:
                raise PropertyError(
                    command.line,
                    f"{command} is neither declare-const nor an assert of one formula.",
                )
        inputs, outputs = self._count("X"), self._count("Y")
        alternatives = self._all_of(asserted)
        on_outputs = sum(not _is_on_input(each) for case in alternatives for each in case)
        if 2 * inputs * len(alternatives) + outputs * on_outputs > MOST_ENTRIES:
            raise _too_large(asserted[-1].line if asserted else 1)
        cases = [self._case(each, inputs, outputs) for each in alternatives]
        return Property(inputs, outputs, [case for case in cases if (case.low <= case.high).all()])

    def _declare(self, command: Form) -> None:
        words = [part.word for part in command.arguments]
        expected = ["", "Real"] if command.head == "declare-fun" else ["Real"]
        if words[1:] != expected or not _VARIABLE.fullmatch(words[0]):
            raise PropertyError(
                command.line, "a declaration must read as (declare-const X_0 Real), or with Y_0."
            )
        if words[0] in self.declared:
            raise PropertyError(command.line, f"{words[0]} is declared twice.")
        self.declared[words[0]] = command.line

    def _count(self, kind: str) -> int:
        names = [name for name in self.declared if name.startswith(kind)]
        for index in range(max(len(names), 1)):
            if f"{kind}_{index}" not in self.declared:
                line = self.declared[names[-1]] if names else 1
                raise PropertyError(line, f"{kind}_{index} is never declared.")
        return len(names)

    def _formula(self, form: Form) -> Alternatives:
        if form.head == "and":
            return self._all_of(form.arguments)
        if form.head == "or":
            found: Alternatives = []
            entries = 0
            for part in form.arguments:
                found += (more := self._formula(part))
                entries += sum(map(len, more))
                if len(found) > MOST_CASES or entries > MOST_ENTRIES:
                    raise _too_large(part.line)
            return found
        if form.head not in _COMPARISONS or len(form.arguments) < 2:
            raise PropertyError(
                form.line,
                f"{form} is not supported. A formula is 'and', 'or', or a comparison of two terms "
                f"by one of {', '.join(_COMPARISONS)}.",
            )
        pairs = list(itertools.pairwise(map(self._term, form.arguments)))
        ordered = {">": pairs, "<": [pair[::-1] for pair in pairs]}
        wanted = ordered[">"] + ordered["<"] if form.head == "=" else ordered[form.head[0]]
        return [[_at_least(*pair, form) for pair in wanted]]

    def _all_of(self, forms: Sequence[Form]) -> Alternatives:
        """Multiply out the alternatives, once their number is known to be within the limits."""
        factors: list[Alternatives] = []
        cases, entries = 1, 0
        for form in forms:
            factors.append(factor := self._formula(form))
            entries = entries * len(factor) + cases * sum(map(len, factor))
            cases *= len(factor)
            if cases > MOST_CASES or entries > MOST_ENTRIES:
                raise _too_large(form.line)
        return [list(itertools.chain(*choice)) for choice in itertools.product(*factors)]

    def _term(self, form: Form) -> Sum:
        if _NUMBER.fullmatch(form.word):
            return {_ONE: float(form.word)}
        if form.word in self.declared:
            return {form.word: 1.0}
        if form.word:
            raise PropertyError(form.line, f"{form} is neither a number nor a declared variable.")
        terms = [self._term(part) for part in form.arguments]
        numbers = [term.get(_ONE, 0.0) if term.keys() <= {_ONE} else None for term in terms]
        match form.head, numbers:
            case "+", [_, *_]:
                return _weighted((1, term) for term in terms)
            case "-", [_]:
                return _weighted([(-1, terms[0])])
            case "-", [_, *_]:
                return _weighted([(1, terms[0]), *((-1, term) for term in terms[1:])])
            case "*", [float(factor), _]:
                return _weighted([(factor, terms[1])])
            case "*", [_, float(factor)]:
                return _weighted([(factor, terms[0])])
            case "/", [_, float(divisor)] if divisor:
                return {name: value / divisor for name, value in terms[0].items()}
        raise PropertyError(
            form.line,
            f"{form} is not supported. A term is linear: +, -, or * or / with a number.",
        )

    def _case(self, inequalities: list[_Inequality], inputs: int, outputs: int) -> Case:
        low, high = np.full(inputs, -np.inf), np.full(inputs, np.inf)
        conditions = [each for each in inequalities if not _is_on_input(each)]
        for coefficients, limit, strict in filter(_is_on_input, inequalities):
            ((name, gain),) = coefficients.items()
            index, bound = int(name[2:]), limit / gain
            bound = math.nextafter(bound, gain * math.inf) if strict else bound
            if gain > 0:
                low[index] = max(low[index], bound)
            else:
                high[index] = min(high[index], bound)
        if not (is_bounded := np.maximum(-low, high) < _LARGEST).all():
            name = f"X_{np.argmin(is_bounded)}"
            raise PropertyError(
                self.declared[name], f"{name} needs a lower and an upper bound within float32."
            )
        conditions = conditions or [_Inequality({}, 0.0, False)]  # Every output is then unsafe.
        directions = np.zeros((len(conditions), outputs))
        for direction, condition in zip(directions, conditions, strict=True):
            for name, gain in condition.coefficients.items():
                direction[int(name[2:])] = gain
        limits = [math.nextafter(c.limit, math.inf) if c.strict else c.limit for c in conditions]
        return Case(low, high, directions, np.array(limits))


def _weighted(terms: Iterable[tuple[float, Sum]]) -> Sum:
    total: Sum = defaultdict(float)
    for weight, term in terms:
        for name, value in term.items():
            total[name] += weight * value
    return {name: value for name, value in total.items() if value}


def _at_least(larger: Sum, smaller: Sum, comparison: Form) -> _Inequality:
    difference = _weighted([(1, larger), (-1, smaller)])
    if not all(abs(value) < _LARGEST for value in difference.values()):
        raise PropertyError(comparison.line, "a number is too large for float32.")
    limit = -difference.pop(_ONE, 0.0)
    if len(difference) > 1 and any(name.startswith("X") for name in difference):
        raise PropertyError(
            comparison.line, "an input can only be compared with a number, so that it has a box."
        )
    return _Inequality(difference, limit, comparison.head in ("<", ">"))


def _is_on_input(inequality: _Inequality) -> bool:
    return next(iter(inequality.coefficients), "").startswith("X")


def _too_large(line: int) -> PropertyError:
    return PropertyError(
        line,
        f"multiplied out, the property has more than {MOST_CASES:,} cases, or {MOST_ENTRIES:,} "
        "bounds and coefficients. Split it into several files.",
    )
