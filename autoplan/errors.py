"""Every error and warning that autoplan raises."""


class Error(Exception):
    """The base of all autoplan errors."""


class InputError(Error):
    """An option, file or argument is not valid."""


class CaptureError(Error):
    """The model does something that one graph cannot stand for."""


class RuleError(Error):
    """A sharding rule is malformed, or does not hold."""


class PlanMismatchError(Error):
    """A saved plan is for another model or mesh."""


class DoesNotFitError(Error):
    """No plan was found within the memory limit."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class RunError(Error):
    """A parallel model was used in a way that would not give one device's numbers."""


class Notice(UserWarning):
    """Something that a user should know, and that leaves the numbers right."""
