"""Wrappers around vLLM's functions: declared as records, and all checked before any is applied."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from vllm_ds4_overlay.errors import Ds4Error

_MARK = "_ds4_hooks"


@dataclass(frozen=True)
class Point:
    """Something of vLLM's that we rely on: `module:attribute.path`, and parameters it takes."""

    target: str
    parameters: tuple[str, ...] = ()

    def problem(self) -> str | None:
        try:
            found = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError):
            return f"{self.target} is gone"
        taken = inspect.signature(found).parameters if self.parameters else ()
        lost = [name for name in self.parameters if name not in taken]
        return f"{self.target} no longer takes {', '.join(lost)}" if lost else None


@dataclass(frozen=True, kw_only=True)
class Hook(Point):
    wrapper: Callable[..., Any]  # called with the original, then the caller's arguments
    reason: str
    until: str  # when it can go

    def apply(self) -> Callable[[], None]:
        """Returns the function that undoes it. Applying it again changes nothing."""
        module, _, path = self.target.partition(":")
        parent, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        original = getattr(owner, name)
        if self in (earlier := getattr(original, _MARK, ())):
            return lambda: None

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        setattr(wrapped, _MARK, (*earlier, self))
        setattr(owner, name, wrapped)
        return lambda: setattr(owner, name, original)


class VllmChangedError(Ds4Error):
    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(
            f"this launch needs vllm-ds4-overlay, which does not fit vLLM {version('vllm')}: "
            f"{'; '.join(problems)}. Upgrade vllm-ds4-overlay, or install a vLLM that it supports."
        )


def problems(points: Iterable[Point]) -> list[str]:
    return [problem for point in points if (problem := point.problem())]


def require(points: Iterable[Point]) -> None:
    if found := problems(points):
        raise VllmChangedError(found)


@contextmanager
def applied(hooks: Sequence[Hook]) -> Iterator[None]:
    require(hooks)
    with ExitStack() as undo:
        for hook in hooks:
            undo.callback(hook.apply())
        yield
