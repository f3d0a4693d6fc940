"""Our reading of a diff, against git's."""

import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.patching.scratch import TOUCHED, snapshot, touched_files
from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.policy.patching.diffs import bundled_diffs, read_diff
from vllm_ds4_overlay.policy.patching.editing import bring_to
from vllm_ds4_overlay.policy.patching.status import PatchState

HEAD = b"Subject: Test\nBase: 1.0\nUntil: never\n\nWhy.\n\n"
# Lines that look like parts of a diff, among others.
LINES = [b"", b" ", b"a", b"b", b"-- a", b"++ b", b"@@ -1 +1 @@", b"diff --git x", b"def f(a-1+2):"]
FILES = st.lists(st.sampled_from(LINES), min_size=1, max_size=40).map(
    lambda lines: b"\n".join(lines) + b"\n"
)


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments])


def test_the_diffs_apply_to_a_vllm_checkout_with_git_and_give_the_same_files(tmp_path):
    ours, gits = (touched_files(tmp_path / name / "vllm") for name in ("ours", "gits"))
    bring_to(PatchState.APPLIED, bundled_diffs(), ours)
    git(gits.parent, "init", "--quiet")
    git(gits.parent, "apply", *bundled("patches").glob("*.diff"))
    assert snapshot(ours) == snapshot(gits)


def test_no_two_diffs_change_the_same_file():
    assert len(TOUCHED) == len(set(TOUCHED))


@settings(max_examples=40)
@given(start=FILES, old=FILES, new=FILES, end=FILES)
def test_any_diff_that_git_writes_goes_both_ways(tmp_path_factory, start, old, new, end):
    base, patched = old + start + end + new, new + start + end + old
    assume(base != patched)
    folder = tmp_path_factory.mktemp("checkout")
    (source := folder / "vllm" / "file.py").parent.mkdir()
    source.write_bytes(base)
    git(folder, "init", "--quiet")
    git(folder, "add", "vllm")
    source.write_bytes(patched)
    (folder / "it.diff").write_bytes(HEAD + git(folder, "diff", "--full-index"))

    (change,) = read_diff(folder / "it.diff").changes
    assert change.rewrite(base, forward=True) == patched
    assert change.rewrite(patched, forward=False) == base


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"topk_ids + shift\n", b"topk_ids - shift\n", "is damaged"),
        (b"Until:", b"Later:", "must hold Subject, Base and Until"),
        (b"index ", b"new file mode 100644\nindex ", "files that exist"),
    ],
)
def test_a_damaged_diff_changes_nothing(tmp_path, old, new, message):
    vllm = touched_files(tmp_path / "vllm")
    before, text = snapshot(vllm), (bundled("patches") / "uneven-expert-offset.diff").read_bytes()
    (tmp_path / "it.diff").write_bytes(text.replace(old, new))
    with pytest.raises(Ds4Error, match=message):
        bring_to(PatchState.APPLIED, [read_diff(tmp_path / "it.diff")], vllm)
    assert snapshot(vllm) == before
