"""Declares what we use of vLLM and what we wrap in it, so that all can be checked before use."""

import dis
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Self

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.log import logger

_MARK = "_ds4_hooks"


@dataclass(frozen=True)
class Dependency:
    """A name in vLLM that we use, as `module:attribute.path`."""

    target: str
    parameters: tuple[str, ...] = ()  # that we pass or read
    attributes: tuple[str, ...] = ()  # that we use on it, or on its instances

    def problem(self) -> str | None:
        try:
            found = pkgutil.resolve_name(self.target)
            taken = inspect.signature(found).parameters if self.parameters else ()
            gone = [name for name in self.attributes if not _has_attribute(found, name)]
        except (ImportError, AttributeError):
            return f"{self.target} is gone"
        except Exception as error:  # this check runs for every model, and must stop none
            return f"{self.target} cannot be used ({error!r:.120})"
        if lost := [name for name in self.parameters if name not in taken]:
            return f"{self.target} no longer takes {', '.join(lost)}"
        return f"{self.target} no longer has {', '.join(gone)}" if gone else None


def uses(table: str) -> tuple[Dependency, ...]:
    """Reads a table in which each `module:name` is followed by its `parameter=`s and attributes."""
    rows = (row.split() for row in re.split(r"\s(?=\S+:)", table) if row.strip())
    return tuple(
        Dependency(
            target,
            tuple(word[:-1] for word in words if word.endswith("=")),
            tuple(word for word in words if not word.endswith("=")),
        )
        for target, *words in rows
    )


def _has_attribute(owner: object, name: str) -> bool:
    """For a class, also if it declares the attribute for its instances, or a method sets it."""
    members = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    return hasattr(owner, name) or any(
        name in member  # the annotations, or a dataclass's fields
        if isinstance(member, dict)
        else inspect.isfunction(member) and _sets(inspect.unwrap(member), name)
        for member in members
    )


def _sets(method: Callable[..., object], name: str) -> bool:
    """By assignment, or by its name as a string, as in torch's `register_buffer`."""
    code = method.__code__
    stores = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
    return name in code.co_consts or (name in code.co_names and name in stores)


@dataclass(frozen=True, kw_only=True)
class Hook(Dependency):
    wrapper: Callable[..., Any]  # called with the original, then the caller's arguments
    reason: str
    until: str  # when it can go
    fallback: "Fallback | None" = field(default=None, compare=False)

    def apply(self) -> Callable[[], None]:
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
            if self.fallback:
                return self.fallback.call(self, original, *args, **kwargs)
            return self.wrapper(original, *args, **kwargs)

        setattr(wrapped, _MARK, (*earlier, self))
        setattr(owner, name, kind(wrapped) if kind else wrapped)
        return lambda: setattr(owner, name, stored)

    def with_fallback(self, fallback: "Fallback") -> Self:
        return replace(self, fallback=fallback)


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


def problems(dependencies: Iterable[Dependency]) -> list[str]:
    return [problem for dependency in dependencies if (problem := dependency.problem())]


def require(dependencies: Iterable[Dependency]) -> None:
    if found := problems(dependencies):
        raise VllmChangedError(found)


def apply_all(hooks: Sequence[Hook]) -> None:
    require(hooks)
    for hook in hooks:
        hook.apply()


@contextmanager
def applied(hooks: Sequence[Hook]) -> Iterator[None]:
    require(hooks)
    with ExitStack() as undo:
        for hook in hooks:
            undo.callback(hook.apply())
        yield
