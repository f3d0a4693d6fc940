"""On a vLLM that does not fit, or when a hook breaks, only the launches that need us stop."""

import json
import pkgutil

import pytest

from tests.integration.plugin.test_config import LLAMA, STOCK_COMMUNICATOR, owners
from tests.integration.plugin.test_front_end import parsed
from tests.support.builds import engine_config, joined
from tests.support.zygote import RankError
from vllm_ds4_overlay.policy.key_guard import KEY_GUARD
from vllm_ds4_overlay.policy.vllm_release import SUPPORTED


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def claim_another_release():
    from vllm_ds4_overlay.plugin import install

    install.version = lambda _: "0.99.0"


def remove(owner, name):
    return lambda: delattr(pkgutil.resolve_name(owner), name)


MISFITS = {
    f"it is made for vLLM {SUPPORTED}": claim_another_release,
    "load_config_file is gone": remove(
        "vllm.utils.argparse_utils:FlexibleArgumentParser", "load_config_file"
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_size_that_needs_the_plan_stops_and_one_that_divides_warns_and_keeps_its_key_guarded(
    zygote, checkpoint, message
):
    folder, change = checkpoint(), MISFITS[message]

    def start():
        from unittest.mock import patch

        from vllm_ds4_overlay.base.log import logger
        from vllm_ds4_overlay.plugin.hooks import VllmChangedError

        change()
        with pytest.raises(VllmChangedError, match=f"needs vllm-ds4-overlay.*{message}"):
            parsed(folder, "-tp", 3)
        with patch.object(logger, "warning") as warn:
            args, _ = parsed(folder, "-tp", 2, "--api-key=k")
        return args.middleware, [call.args[0] % call.args[1:] for call in warn.call_args_list]

    middleware, (warning,) = zygote.run(start)
    assert middleware == [KEY_GUARD]
    assert message in warning and "DeepSeek V4 runs unchecked" in warning


def test_another_release_keeps_its_own_classes_and_config_functions(zygote, checkpoint, llama):
    folder = checkpoint()

    def start():
        from vllm import ModelRegistry
        from vllm.config import ModelConfig

        claim_another_release()
        engine_config(llama, 2), engine_config(folder, 2)
        entry = ModelRegistry.models["DeepseekV4ForCausalLM"]
        return hasattr(entry, "stock"), hasattr(
            ModelConfig.verify_with_parallel_config, "_ds4_hooks"
        )

    assert zygote.run(start) == (False, False)


def test_a_workers_missing_target_stops_only_a_planned_launch(zygote, checkpoint):
    change = remove("vllm.v1.worker.gpu_worker:Worker", "determine_available_memory")

    with pytest.raises(RankError, match=r"needs vllm-ds4-overlay.*available_memory is gone"):
        zygote.on_ranks(3, owners(checkpoint(), 3, prepare=change))
    found = zygote.on_ranks(2, owners(checkpoint(), 2, prepare=change))
    assert found[0][0].startswith("vllm.models.")


def break_our_hooks_after_the_check():
    from vllm.plugins import load_general_plugins

    from vllm_ds4_overlay.plugin import all_reduce_selection, config

    load_general_plugins()
    all_reduce_selection.Variable = config.Variable = None  # so that using them raises


def test_another_model_starts_when_our_hooks_break(zygote, llama):
    found = zygote.on_ranks(2, owners(llama, 2, prepare=break_our_hooks_after_the_check))
    assert found[0][0].startswith("vllm.model_executor.") and found[0][1] == STOCK_COMMUNICATOR


def test_v4_stops_when_our_hooks_break(zygote, checkpoint):
    with pytest.raises(RankError, match="'NoneType' object has no attribute"):
        zygote.on_ranks(2, owners(checkpoint(), 2, None, break_our_hooks_after_the_check))


def test_a_spawned_worker_of_v4_stops_when_our_hook_breaks(zygote, checkpoint):
    path = checkpoint()

    def on_rank(rank):
        from vllm_ds4_overlay.plugin import all_reduce_selection, config

        handed = engine_config(path, 1)
        config._met_ours, all_reduce_selection.Variable = False, None
        with joined(rank, handed):
            from vllm.platforms import current_platform

            current_platform.get_device_communicator_cls()

    with pytest.raises(RankError, match="'NoneType' object has no attribute 'ALLREDUCE'"):
        zygote.on_ranks(1, on_rank)
