"""The arithmetic: the oracle against torch, then each build of the kernel against the oracle."""

import numpy as np
import pytest
import torch

from tests.support.transport.programs import (
    NO_INLINING,
    build,
    need,
    random_calls,
    random_script,
    script_of,
    scripted,
    verdict,
)
from vllm_ds4_overlay.transport.communicator import FORMAT_OF
from vllm_ds4_overlay.transport.selftest import patterns


def as_tensor(bits, dtype):
    return torch.from_numpy(bits.copy().view(np.uint8)).view(dtype)


@pytest.mark.parametrize("dtype", FORMAT_OF)
@pytest.mark.parametrize("seed", [1, 8])
def test_the_oracle_adds_in_rank_order_in_fp32_and_rounds_once(dtype, seed):
    terms = patterns.mixed_terms(dtype, 16000, 7, seed)
    total = as_tensor(terms[0], dtype).float()
    for term in terms[1:]:
        total = total + as_tensor(term, dtype).float()
    expected, found = total.to(dtype), as_tensor(patterns.exact_sum(terms, dtype), dtype)
    numbers = ~expected.isnan()
    assert torch.equal(found.isnan(), ~numbers)
    assert torch.equal(found[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))
    assert expected.isinf().any() and not numbers.all()


def every_16_bit_pattern():
    """Each one added to -0, to itself, to its neighbour and to random others, for two ranks."""
    every = np.arange(2**16, dtype=np.uint16)
    random = np.random.default_rng(0)
    partners = [np.full_like(every, 0x8000), every, every + 1, random.permutation(every)]
    partners.append(every - random.integers(8 << 7, 12 << 10, len(every), np.uint16))  # Near ties.
    return [
        scripted(dtype, start // 4096 % 2, [every[start:][:4096], partner[start:][:4096]])
        for dtype in (torch.bfloat16, torch.float16)
        for partner in partners
        for start in range(0, len(every), 4096)
    ]


@pytest.mark.parametrize(
    ("compiler", "runner"),
    [
        pytest.param("g++", [], marks=need("g++")),
        pytest.param("clang++", [], marks=need("clang++")),
        pytest.param(
            "aarch64-linux-gnu-g++",
            ["qemu-aarch64"],
            marks=need("aarch64-linux-gnu-g++", "qemu-aarch64"),
        ),
    ],
)
def test_the_cpu_build_gives_the_oracles_bits(tmp_path, compiler, runner):
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", *(["-static"] if runner else [])]
    program = build("threads.cpp", tmp_path, 2, *flags, compiler=compiler)
    script = script_of(2, 8192, every_16_bit_pattern() + random_calls(2, 300, seed=1))
    assert verdict([*runner, program], script) == "ok"


@need("g++")
def test_the_gpus_word_by_word_arithmetic_gives_them_too(tmp_path):
    program = build("simulator.cpp", tmp_path, 2, "-Og", *NO_INLINING)
    assert verdict([program, 0, 0, "none"], script_of(2, 8192, every_16_bit_pattern())) == "ok"


@need("g++")
def test_sixteen_ranks_stay_inside_their_memory(tmp_path):
    flags = ["-O0", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = build("threads.cpp", tmp_path, 16, *flags, *NO_INLINING)
    script = random_script(16, 60, seed=2, sizes=(1, 7, 64, 1023, 1025, 4096))
    assert verdict([program], script) == "ok"
