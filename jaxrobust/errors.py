"""The errors that jaxrobust raises on purpose."""


class InputError(ValueError):
    """An argument is wrong or ambiguous. The message names the value, the cause and the fix."""


class NotDifferentiableError(InputError):
    """JAX cannot differentiate the model, because of a `while_loop` or a host callback."""


class NotReportableError(RuntimeError):
    """A number was asked of a report whose checks do not support it."""
