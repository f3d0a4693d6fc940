"""Errors that a user is meant to read: one or two lines that name the cause and the fix."""


class Ds4Error(RuntimeError):
    """A check or a job failed."""

    exit_status = 1


class BadInputError(Ds4Error, ValueError):
    """The request cannot be met as given."""

    exit_status = 2


class NoPlanError(BadInputError):
    """A checkpoint is quantized in a way that the shard plan does not know."""
