import pytest

from vllm_ds4_overlay.models import ARCHITECTURES, RELEASES, read_model
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH as V4
from vllm_ds4_overlay.models.deepseek_v41.releases import FLASH as V41
from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
from vllm_ds4_overlay.policy.planned import judge_dividing_size
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import Layout, Parallelism


def judge(config=RELEASES[V41], tp=4, layout=Layout.AUTO, obstacle=None, **asked):
    request = LaunchRequest(config, Parallelism(tp), {}, **{"chip": (12, 0)} | asked)
    return judge_dividing_size(request, read_model(config), layout, obstacle)


def test_every_architecture_has_launch_rules():
    assert tuple(LAUNCH_RULES) == ARCHITECTURES


@pytest.mark.parametrize("asked", [{}, {"tp": 8}, {"chip": (9, 0)}])
def test_a_dividing_size_gets_the_plan_where_vllm_would_pad_the_experts(asked):
    assert judge(**asked) == (True, None)


@pytest.mark.parametrize(
    "asked",
    [
        {"tp": 2},  # 2304 is 2 x 9 x 128
        {"chip": (9, 0), "moe_backend": "marlin"},  # and 4 x 9 x 64
        {"chip": (10, 0)},  # whose kernels need equal widths
        {"chip": None},
        {"nvidia": False},
        {"config": RELEASES[V4] | {"moe_intermediate_size": 2304}},
    ],
)
def test_nothing_is_said_where_the_plan_would_gain_nothing(asked):
    assert judge(**asked, obstacle="never shown") == (False, None)


@pytest.mark.parametrize(
    ("asked", "why"),
    [
        ({"layout": Layout.PADDED}, "DS4_LAYOUT says so"),
        ({"obstacle": "it sleeps"}, "it sleeps"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"pipeline_parallel_size": 2}, "not verified with pipeline parallelism"),
        ({"draft": "dspark", "draft_moe_backend": "marlin"}, "the MoE backend marlin"),
    ],
)
def test_a_launch_that_the_plan_would_refuse_stays_vllms_own(asked, why):
    is_planned, why_not = judge(**asked)
    assert not is_planned and why in why_not
