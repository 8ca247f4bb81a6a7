"""What every check gives."""

import enum
import textwrap
from dataclasses import dataclass, field
from typing import Any


class Verdict(enum.StrEnum):
    """A check's conclusion. Each equals its name in lower case."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    """The verdict of one check.

    Attributes:
        name: What was checked.
        verdict: `"pass"`, `"fail"`, `"inconclusive"` for too little evidence, or `"skipped"`.
        finding: What was seen, in words.
        next_step: What to do about it, if anything.
        evidence: The figures behind the verdict.
        cause: The kind of fault, for a check that tells kinds apart.
        required: Whether a number is withheld unless this passes. A failure always withholds it.
    """

    name: str
    verdict: Verdict
    finding: str
    next_step: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    cause: str | None = None
    required: bool = True

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass."""
        return self.verdict == Verdict.PASS

    @property
    def withholds(self) -> bool:
        """Whether this check keeps a number from being reported."""
        return self.verdict == Verdict.FAIL or (self.required and not self.passed)

    def __bool__(self) -> bool:
        """Whether it passed, so that `assert check` can fail."""
        return self.passed

    def __str__(self) -> str:
        head = f"{self.name}: {self.verdict}" + (f" ({self.cause})" if self.cause else "")
        lines = [f"{head}. {self.finding}"] + [f"  Next: {self.next_step}"] * bool(self.next_step)
        return "\n".join(textwrap.fill(line, 96, subsequent_indent="  ") for line in lines)


def skipped(name: str, why: str, *, required: bool = False, next_step: str = "") -> Check:
    """A check that did not run."""
    return Check(name, Verdict.SKIPPED, why, next_step, required=required)
