"""The errors that jaxrobust raises on purpose."""


class InputError(ValueError):
    """An argument is wrong or ambiguous. The message names the value, the cause and the fix."""


class NotDifferentiableError(InputError):
    """JAX cannot differentiate the model, because of a `while_loop` or a host callback.

    Attributes:
        finding: What is wrong.
        advice: What to do about it.
    """

    def __init__(self, finding: str, advice: str) -> None:
        super().__init__(finding, advice)
        self.finding = finding
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


class CannotBoundError(InputError):
    """A model or a threat has a part for which no sound bound is known."""


class NotReportableError(RuntimeError):
    """A number was asked of a report whose checks do not support it."""
