"""The `DS4_ALLREDUCE_*` variables."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import MIB, format_bytes
from vllm_ds4_overlay.base.values import read_names, read_size, read_switch
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.transport.routes import PLACEMENTS, Placement

_DEFAULT_MAX_BYTES = MIB
_TIMED_MAX_BYTES_ON_GPUS = 3 * MIB  # A decode step of 64 streams with five draft tokens each.
_LARGEST_BYTES = 16 * MIB
_LONGEST_SECONDS = 10**6


def variable_of(field: str) -> Variable:
    return Variable[f"ALLREDUCE_{field.upper()}"]


@dataclass(frozen=True)
class AllReduceSettings:
    """Each field is the variable of the same name: `min_size` is `DS4_ALLREDUCE_MIN_SIZE`."""

    min_size: int | None = None
    max_size: int | None = None
    single_channel: bool = False
    p2p: bool | None = None
    placements: tuple[Placement, ...] = PLACEMENTS
    timeout: float = 300.0
    startup_timeout: float = 3600.0
    selftest_timeout: float = 20.0
    retune: bool = False
    connect_timeout: float = 300.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            must = f"{variable_of(name)} must"
            if name.endswith("size") and not 0 <= (value or 0) <= _LARGEST_BYTES:
                raise BadInputError(f"{must} be 0 to {format_bytes(_LARGEST_BYTES)}")
            if name.endswith("timeout") and not 0 < value <= _LONGEST_SECONDS:
                raise BadInputError(f"{must} be above 0 and at most {_LONGEST_SECONDS} seconds")
            if name == "placements" and not set() < set(value) <= set(PLACEMENTS):
                known = ",".join(PLACEMENTS)
                raise BadInputError(f"{must} list some of {known}, not {','.join(value)!r}")
        if self.min_size and self.min_size > self.max_bytes:
            raise BadInputError(
                f"{Variable.ALLREDUCE_MIN_SIZE} ({format_bytes(self.min_size)}) is above "
                f"{Variable.ALLREDUCE_MAX_SIZE} ({format_bytes(self.max_bytes)}): raise the maximum"
            )

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "AllReduceSettings":
        names = (field.name for field in fields(cls))
        values = {name: variable_of(name).read(_reader_of(name), env) for name in names}
        return cls(**{name: value for name, value in values.items() if value is not None})

    @property
    def sizes_by_hand(self) -> bool:
        return self.min_size is not None or self.max_size is not None

    @property
    def max_bytes(self) -> int:
        return _DEFAULT_MAX_BYTES if self.max_size is None else self.max_size

    def max_bytes_on(self, device_type: str) -> int:
        """Returns the largest call. On GPUs it is larger where timing decides who takes a size."""
        timed_on_gpus = device_type == "cuda" and not self.sizes_by_hand
        return _TIMED_MAX_BYTES_ON_GPUS if timed_on_gpus else self.max_bytes


def _reader_of(field: str) -> Callable[[str], Any]:
    if field == "placements":
        return lambda text: read_names(text.lower())
    return {"size": read_size, "timeout": _read_seconds}.get(field.split("_")[-1], read_switch)


def _read_seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("write a number of seconds") from None
