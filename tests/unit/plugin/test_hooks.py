"""The mechanism of hooks, on a class of the test's own."""

import sys
from contextlib import ExitStack

import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.plugin.hooks import Fallback, Hook, Hooks, VllmChangedError, apply_all


@pytest.fixture
def host(monkeypatch):
    class Host:
        calls = 0

        def method(self, number):
            Host.calls += 1
            return 12 // number

        static = staticmethod(lambda: 1)
        named = classmethod(lambda cls: cls.__name__)
        value = property(lambda self: 2)

    monkeypatch.setitem(sys.modules, "host", type(sys)("host"))
    sys.modules["host"].Host = Host
    return Host


def hook(name, wrapper):
    return Hook(f"host:Host.{name}", wrapper=wrapper, reason="", until="")


def applied(hooks, fallback=None):
    undo = ExitStack()
    for one in hooks:
        undo.callback(one.apply(fallback))
    return undo


def fails_before(original, host, number):
    raise ImportError


def fails_after(original, host, number):
    return original(host, number).renamed


def lacks_a_new_parameter(original, host):
    return original(host)


@pytest.mark.parametrize("wrapper", [fails_before, fails_after, lacks_a_new_parameter])
def test_a_broken_hook_runs_the_original_once_unless_the_launch_is_ours(host, wrapper):
    with applied([hook("method", wrapper)], Fallback(lambda: False)):
        assert (host().method(4), host.calls) == (3, 1)
        with pytest.raises(ZeroDivisionError):
            host().method(0)
        assert host.calls == 2
    ours = applied([hook("method", wrapper)], Fallback(lambda: True))
    with ours, pytest.raises((ImportError, AttributeError, TypeError)):
        host().method(4)


def test_a_hook_that_broke_before_the_model_was_known_stops_a_launch_of_ours(host):
    met = []
    fallback = Fallback(lambda: bool(met))
    hooks = [hook("method", fails_before), hook("static", lambda original: met.append(original))]
    with applied(hooks, fallback):
        assert host().method(4) == 3
        with pytest.raises(ImportError):
            host.static()


def test_a_refusal_is_no_reason_to_fall_back(host):
    def refuses(original, host, number):
        raise BadInputError("no")

    refusing = applied([hook("method", refuses)], Fallback(lambda: False))
    with refusing, pytest.raises(BadInputError):
        host().method(4)


def test_every_kind_of_attribute_is_wrapped_once_and_put_back(host):
    class Child(host):
        pass

    def results():
        return Child().static(), Child.named(), Child().value

    def twice(original, *args):
        return original(*args) * 2

    hooks = [hook(name, twice) for name in ("static", "named", "value")]
    with apply_all(hooks), apply_all(hooks):
        assert results() == (2, "ChildChild", 4)
    assert results() == (1, "Child", 2)


def test_a_table_takes_the_wrapper_for_each_target_and_leaves_it_callable(host):
    hooks = Hooks(until="soon")

    @hooks.wrap("host:Host.static", "host:Host.value", reason="why")
    def negated(original, *args):
        return -original(*args)

    assert {(one.reason, one.until) for one in hooks} == {("why", "soon")}
    with apply_all(hooks):
        assert (host.static(), host().value, negated(lambda: 3)) == (-1, -2, -3)


def test_a_missing_target_is_named_and_none_of_its_table_is_applied(host):
    hooks = [hook(name, lambda original: 7) for name in ("static", "renamed")]
    with pytest.raises(VllmChangedError, match=r": host:Host\.renamed is gone\. Upgrade"):
        apply_all(hooks)
    assert host.static() == 1
