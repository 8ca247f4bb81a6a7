"""The errors that jaxrobust raises on purpose."""


class InputError(ValueError):
    """An argument is wrong or ambiguous. The message names the value, the cause and the fix."""


class NotReportableError(RuntimeError):
    """A number was asked of a report whose checks do not support it."""
