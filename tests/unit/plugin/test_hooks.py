"""The mechanism of hooks, on a class of the test's own."""

import sys

import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.plugin.hooks import Fallback, Hook, applied, problems, uses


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


def fails_before(original, host, number):
    raise ImportError


def fails_after(original, host, number):
    return original(host, number).renamed


def lacks_a_new_parameter(original, host):
    return original(host)


@pytest.mark.parametrize("wrapper", [fails_before, fails_after, lacks_a_new_parameter])
def test_a_broken_hook_runs_the_original_once_unless_the_launch_is_ours(host, wrapper):
    with applied([hook("method", wrapper).with_fallback(Fallback(lambda: False))]):
        assert (host().method(4), host.calls) == (3, 1)
        with pytest.raises(ZeroDivisionError):
            host().method(0)
        assert host.calls == 2
    ours = hook("method", wrapper).with_fallback(Fallback(lambda: True))
    with applied([ours]), pytest.raises((ImportError, AttributeError, TypeError)):
        host().method(4)


def test_a_hook_that_broke_before_the_model_was_known_stops_a_launch_of_ours(host):
    met = []
    fallback = Fallback(lambda: bool(met))
    hooks = [hook("method", fails_before), hook("static", lambda original: met.append(original))]
    with applied([one.with_fallback(fallback) for one in hooks]):
        assert host().method(4) == 3
        with pytest.raises(ImportError):
            host.static()


def test_a_refusal_is_no_reason_to_fall_back(host):
    def refuses(original, host, number):
        raise BadInputError("no")

    refusing = hook("method", refuses).with_fallback(Fallback(lambda: False))
    with applied([refusing]), pytest.raises(BadInputError):
        host().method(4)


def test_every_kind_of_attribute_is_wrapped_once_and_put_back(host):
    class Child(host):
        pass

    def results():
        return Child().static(), Child.named(), Child().value

    def twice(original, *args):
        return original(*args) * 2

    hooks = [hook(name, twice) for name in ("static", "named", "value")]
    with applied(hooks), applied(hooks):
        assert results() == (2, "ChildChild", 4)
    assert results() == (1, "Child", 2)


def test_an_attribute_counts_if_the_class_has_it_declares_it_or_sets_it(host):
    class Child(host):
        declared: int

        def __init__(self, other):
            self.assigned = other.only_read

    sys.modules["host"].Child = Child
    assert problems(uses("host:Child calls value declared assigned host:Host.method number=")) == []
    assert problems(uses("host:Child assigned only_read renamed host:Host.method count=")) == [
        "host:Child no longer has only_read, renamed",
        "host:Host.method no longer takes count",
    ]
