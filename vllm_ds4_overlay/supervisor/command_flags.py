"""The vLLM flags in a user's own command, read as vLLM reads them.

The command may run any program, or a vLLM with flags of its own, so other words are left alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.flags import merged, read_flags, read_options

CONFIG = "--config"


def options_in(argv: Sequence[str]) -> dict[str, Any]:
    """The options by their full names. `--config` is one of them only if its file is unreadable."""
    options: dict[str, Any] = {}
    for name, place in sorted(_flags(argv), key=lambda flag: flag[0] != CONFIG):
        try:
            options = merged(options, read_options([argv[n] for n in place]))
        except BadInputError:
            options[name] = None  # whether the value will do is for the program to say
    return options


def places_of(wanted: str, argv: Sequence[str]) -> list[int]:
    """Where a flag and its values stand, however it is spelt."""
    return [n for name, place in _flags(argv) if name == wanted for n in place]


def _flags(argv: Sequence[str]) -> Iterator[tuple[str, range]]:
    starts = [n for n, word in enumerate(argv) if word.startswith("-")]
    for start, end in zip(starts, [*starts[1:], len(argv)], strict=False):
        with suppress(BadInputError):
            for flag in read_flags([argv[start]]):
                # The model's name may follow a flag's last value.
                if flag.values or flag.option.takes == "none":
                    end = start + 1
                elif flag.option.takes != "several":
                    end = min(end, start + 2)
                yield flag.name, range(start, end)
