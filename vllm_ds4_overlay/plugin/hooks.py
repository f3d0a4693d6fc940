"""Declares the functions that we wrap, so that each can be checked, listed and put back."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.log import logger

_MARK = "_ds4_hooks"


@dataclass(frozen=True)
class Hook:
    target: str  # as `module:attribute.path`
    wrapper: Callable[..., Any]  # called with the original, then the caller's arguments
    reason: str
    until: str  # when it can go

    def problem(self) -> str | None:
        try:
            pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError):
            return f"{self.target} is gone"
        except Exception as error:  # another package's import, which must stop no other model
            return f"{self.target} cannot be used ({error!r:.120})"
        return None

    def apply(self, fallback: "Fallback | None" = None) -> Callable[[], None]:
        """Returns the function that undoes it. Applying it again changes nothing."""
        module, _, path = self.target.partition(":")
        parent, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        stored, original = inspect.getattr_static(owner, name, None), getattr(owner, name)
        # A class method, static method or property is wrapped as the function inside it.
        kind = type(stored) if inspect.isclass(owner) else None
        if kind in (classmethod, staticmethod, property):
            original = getattr(stored, "fget" if kind is property else "__func__")
        else:
            stored, kind = original, None
        if self in (earlier := getattr(original, _MARK, ())):
            return lambda: None

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if fallback:
                return fallback.call(self, original, *args, **kwargs)
            return self.wrapper(original, *args, **kwargs)

        setattr(wrapped, _MARK, (*earlier, self))
        setattr(owner, name, kind(wrapped) if kind else wrapped)
        return lambda: setattr(owner, name, stored)


class Hooks(list[Hook]):
    """A table of hooks that are applied together. `until` holds for those that name none."""

    def __init__(self, until: str = "") -> None:
        self._until = until

    def wrap[F: Callable[..., Any]](
        self, *targets: str, reason: str, until: str = ""
    ) -> Callable[[F], F]:
        """Enters the decorated function as the wrapper of each target."""

        def enter(wrapper: F) -> F:
            self.extend(Hook(target, wrapper, reason, until or self._until) for target in targets)
            return wrapper

        return enter


class Fallback:
    """Keeps other models running when a hook that every model meets breaks.

    vLLM's own behaviour then takes over. A launch that `is_ours` stops instead, also if the hook
    broke before the model was known.
    """

    def __init__(self, is_ours: Callable[[], bool]) -> None:
        self._is_ours = is_ours
        self._errors: dict[str, Exception] = {}

    def call(self, hook: Hook, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        returned: list[Any] = []
        raised: list[Exception] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                returned.append(original(*args, **kwargs))
            except Exception as error:
                raised.append(error)
                raise
            return returned[-1]

        try:
            result = hook.wrapper(watched, *args, **kwargs)
        except Ds4Error:
            raise  # a refusal is the hook's own work
        except Exception as error:
            if raised or self._is_ours():
                raise
            if self._errors.setdefault(hook.target, error) is error:
                message = "DS4: the hook on %s failed with %.200r, so vLLM runs as without it"
                logger.warning(message, hook.target, error)
            result = returned[-1] if returned else original(*args, **kwargs)
        if self._errors and self._is_ours():
            raise next(iter(self._errors.values()))
        return result


class VllmChangedError(Ds4Error):
    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(
            f"this launch needs vllm-ds4-overlay, which does not fit vLLM {version('vllm')}: "
            f"{'; '.join(problems)}. Upgrade vllm-ds4-overlay, or install a vLLM that it supports."
        )


def problems(hooks: Iterable[Hook]) -> list[str]:
    return [problem for hook in hooks if (problem := hook.problem())]


def apply_all(hooks: Sequence[Hook]) -> ExitStack:
    """Applies all or none. They last, unless the result is used in a `with` statement."""
    if found := problems(hooks):
        raise VllmChangedError(found)
    undo = ExitStack()
    for hook in hooks:
        undo.callback(hook.apply())
    return undo
