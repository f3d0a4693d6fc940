"""A config's value of the wrong type is bad input, and a bug of ours is not."""

from contextlib import suppress

import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models import ARCHITECTURES, RELEASES, find_architecture, read_model
from vllm_ds4_overlay.models.decoder import config as keys
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH, FLASH_0731
from vllm_ds4_overlay.models.deepseek_v41.releases import FLASH as V41
from vllm_ds4_overlay.sharding.plan import Parallelism

VALUES = (None, True, -1, 3, 2.5, "3", [], [[1]], [{}] * 64, ["a", "a"], {"a": 1})
OPTIONAL = ("layer_types", "mlp_layer_types", "n_mtp_layers", "ignore", "moe_quant_algo")


def changed(config):
    for key in (*config, *OPTIONAL):
        nested = changed(config[key]) if isinstance(config.get(key), dict) else ()
        yield from (config | {key: value} for value in (*VALUES, *nested))


@pytest.mark.parametrize("release", [FLASH, FLASH_0731, V41])
def test_any_value_under_any_key_is_read_or_refused(release):
    refusals = 0
    for config in changed(RELEASES[release]):
        try:
            read_model(config)
        except BadInputError as error:
            refusals += 1
            assert str(error).startswith("config: ")
        if one := find_architecture(config):  # these are asked before the config is read
            asked = {one.needs_plan: [Parallelism(3)], one.MINIATURE.cut_to: [8]}
            for ask, more in (asked | {one.draft_in: [], one.draft_fault: []}).items():
                with suppress(BadInputError):
                    ask(config, *more)
    assert refusals > 200


def test_the_key_of_a_wrong_type_is_named():
    with pytest.raises(BadInputError, match="compress_ratios must be a list, not 4"):
        read_model(RELEASES[FLASH] | {"compress_ratios": 4})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_bug_of_ours_is_not_blamed_on_the_config(architecture, monkeypatch):
    monkeypatch.setattr(keys, "read_formats", None)
    with pytest.raises(TypeError):
        read_model(architecture.MINIATURE.tiny_config())
