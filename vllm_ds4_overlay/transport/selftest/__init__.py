"""What start-up runs before it trusts a route: the check of every bit, and the timing."""

from vllm_ds4_overlay.base.errors import Ds4Error


class WrongSumError(Ds4Error):
    """An all-reduce ran to its end, and its result is not the sum."""
