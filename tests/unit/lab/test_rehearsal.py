"""The parts of a rehearsal that need no null GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ds4_overlay.lab.rehearsal.entry_points import calls_without_results
from vllm_ds4_overlay.launch.first_error import first_error
from vllm_ds4_overlay.models import RELEASES, read_model
from vllm_ds4_overlay.models.deepseek_v4.config import cut_to
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4


@given(st.sampled_from(sorted(DeepseekV4.RELEASES)), st.integers(3, 43))
def test_a_cut_config_keeps_its_first_layers_and_its_draft(release, layers):
    whole, cut = (read_model(c) for c in (RELEASES[release], cut_to(RELEASES[release], layers)))
    assert cut.compress_ratios == whole.compress_ratios[:layers]
    assert cut.config["compress_ratios"][layers:] == whole.config["compress_ratios"][whole.layers :]
    assert (cut.draft, len(cut.draft_inputs)) == (
        whole.draft,
        len(whole.draft_inputs),
    )


@given(
    st.lists(st.sampled_from(["int n", "CUstream s", "const char *name", "unsigned f __dv(0)"])),
    st.sampled_from(
        ["size_t *out", "void **out", "const char **out", "int out[]", "char* const o"]
    ),
)
def test_any_writable_pointer_counts_as_returning_data(inputs, output):
    headers = f"""
        /* cuInComment(int n); */ CUresult CUDAAPI cuPlain({", ".join(inputs) or "void"});
        CUresult CUDAAPI cuWrites(
            {", ".join([*inputs, output])});
    """
    assert calls_without_results(headers) == {"cuPlain"}


def test_the_cause_is_the_first_error_and_the_frame_of_its_own_process():
    def rank(number, level, text):
        return f"(Worker_TP{number} pid={number}) {level} 01-02 03:04:05 [executor.py:12] {text}"

    log = [
        rank(0, "WARNING", "ImportError: an optional library"),
        rank(1, "ERROR", '  File "/env/site-packages/vllm/o_proj.py", line 93, in o_proj'),
        rank(2, "ERROR", '  File "/env/site-packages/vllm/other.py", line 1, in other'),
        rank(1, "ERROR", "    raise RuntimeError(message)"),
        rank(1, "ERROR", "RuntimeError: t.dim() == N"),
        "RuntimeError: Engine core initialization failed.",
    ]
    cause = ("RuntimeError: t.dim() == N", "raised in o_proj at vllm/o_proj.py:93")
    assert first_error("\n".join(log)) == cause
    assert first_error(log[0]) is None


@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        (["triton.runtime.errors.OutOfResources: shared memory", "RuntimeError: x"], "memory"),
        (["RuntimeError: Ninja output:", "[1/2] nvcc", "a.cu(3): error: no b"], "error: no b"),
        (["ValidationError: 1 validation error for VllmConfig", "  Value error, no"], "error, no"),
    ],
)
def test_the_cause_comes_with_its_reason(lines, ending):
    assert first_error("\n".join(lines)).message.endswith(ending)
