"""The hooks, against the installed vLLM."""

import json
from collections import Counter

from scripts.hook_digests import RECORD, digests


def test_every_hook_finds_its_target(zygote):
    def problems():
        from vllm_ds4_overlay.plugin.inventory import all_problems

        return all_problems()

    assert zygote.run(problems) == []


def test_no_hooked_function_has_changed_since_it_was_read(zygote):
    found, recorded = zygote.run(digests), json.loads(RECORD.read_text())
    changed = sorted({target for target, _ in found.items() ^ recorded.items()})
    assert not changed, "\n".join(["Read these again, then run scripts/digest-hooks:", *changed])


def test_the_plugin_and_the_rehearsal_each_wrap_a_function_once(zygote):
    def targets():
        from vllm_ds4_overlay.lab.rehearsal.inside.install import HOOKS
        from vllm_ds4_overlay.plugin.inventory import ALL_HOOKS

        return [Counter(hook.target for hook in hooks) for hooks in (ALL_HOOKS, HOOKS)]

    for counts in zygote.run(targets):
        assert counts and [target for target, count in counts.items() if count > 1] == []
