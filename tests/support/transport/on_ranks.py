"""Runs a test's function on real processes, joined by gloo."""

from contextlib import closing
from functools import partial
from itertools import islice

import torch

from vllm_ds4_overlay.transport import AllReduce, AllReduceSettings
from vllm_ds4_overlay.transport.tools.launcher import outcomes, run_ranks

TIMEOUT = 240


def on_ranks(job, world=3, on="cpu", **arguments):
    return run_ranks(partial(job, **arguments), world, on, TIMEOUT)


def first_outcomes(count, job, world=3, on="cpu", **arguments):
    """The results or errors of the first ranks to end, by rank. The others are killed."""
    with closing(outcomes(partial(job, **arguments), world, on, TIMEOUT)) as arriving:
        return dict(islice(arriving, count))


def forced(group, fallback=None, on_failure=None, **settings):
    """An AllReduce that uses the kernel up to 64 KiB, whatever the machine's load."""
    settings = AllReduceSettings(**{"max_size": 65536, "selftest_timeout": TIMEOUT, **settings})
    hooks = {"fallback": fallback, "on_failure": on_failure}
    reducer = AllReduce(group.process_group, "cpu", settings=settings, **hooks)
    assert ("-shot" in reducer.describe()) == (settings.max_size > 0), reducer.describe()
    return reducer


def sums_correctly(reducer, group, numel=1000):
    result = reducer.all_reduce(torch.arange(numel, dtype=torch.float32) + group.rank)
    return torch.equal(result, torch.arange(numel) * group.size + sum(range(group.size)) + 0.0)
