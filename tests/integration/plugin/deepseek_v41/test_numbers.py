"""V4.1 against stock vLLM on one rank, through the whole engine. transformers has no V4.1."""

from functools import cache, partial

import pytest

from tests.support.launch.commands import run
from tests.support.v41.engine import generate, worst_rms
from tests.support.v41.faults import FAULTS
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo.server import (
    STOCK_TOLERANCE,
    Completion,
    errors_against,
    random_prompt,
)
from vllm_ds4_overlay.models.deepseek_v41.releases import IMAGE_TOKEN_ID
from vllm_ds4_overlay.models.deepseek_v41.tiny import tiny_config

SHORT, TOKENS = [random_prompt(11, 640)], 3
thorough = partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(scope="module")
def stock(zygote, tiny_v41):
    return cache(lambda chip: generate(zygote, tiny_v41, 1, SHORT, TOKENS, chip, draft=True))


def assert_agrees(ours, theirs):
    assert ours.is_planned and not theirs.is_planned
    errors = [worst_rms(ours.logprobs, theirs.logprobs)]
    if theirs.draft_logits is not None:
        errors.append(worst_rms(ours.draft_logits, theirs.draft_logits))
    print("worst rms", errors)
    assert max(errors) < STOCK_TOLERANCE


@pytest.mark.serve
@pytest.mark.parametrize(
    ("tp", "chip"),
    [(3, "sm120"), *map(thorough, (4, 5, 6, 7, 8), ("sm120", "sm90", "sm90", "sm120", "sm90"))],
)
def test_log_probabilities_and_draft_logits_are_stock_vllms(zygote, tiny_v41, stock, tp, chip):
    assert_agrees(generate(zygote, tiny_v41, tp, SHORT, TOKENS, chip, draft=True), stock(chip))


@pytest.mark.thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_changes_the_numbers(zygote, tiny_v41, stock, fault):
    ours = generate(zygote, tiny_v41, 3, SHORT, 1, plant=partial(FAULTS[fault][0], None))
    print(fault, "rms", error := worst_rms(ours.logprobs, stock("sm120").logprobs[:1]))
    assert 1.5 * STOCK_TOLERANCE < error < 10


@pytest.mark.thorough
def test_a_prompt_of_several_chunks_that_outgrows_the_window_and_the_indexer(zygote, tmp_path):
    write_checkpoint(tmp_path, tiny_config(index_topk=128, candidate_topk_blocks=18))
    prompts = [random_prompt(150, 640)]
    assert_agrees(
        *(
            generate(zygote, tmp_path, tp, prompts, 2, "sm90", language_model_only=True)
            for tp in (3, 1)
        )
    )


@pytest.mark.thorough
def test_an_image_with_the_released_vocabulary(zygote, tmp_path):
    from PIL import Image

    write_checkpoint(tmp_path, tiny_config(vocab_size=129280, dspark_target_layer_ids=[]))
    image = Image.effect_mandelbrot((84, 84), (-2, -1, 1, 1), 20).convert("RGB")
    tokens = [*random_prompt(3, 129000), IMAGE_TOKEN_ID, *random_prompt(4, 129000)]
    prompts = [{"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}]
    ours, theirs = (generate(zygote, tmp_path, tp, prompts, 1) for tp in (3, 1))
    assert ours.completions[0].prompt.count(IMAGE_TOKEN_ID) > 4
    assert_agrees(ours, theirs)


@pytest.mark.thorough
def test_the_demo_serves_it_and_compares_with_stock_vllm():
    done = run("demo", "--architecture", "v4.1", "--draft", "dspark")
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("PASS: agrees with stock vLLM at TP 3")


def test_the_reference_starts_again_where_it_chooses_another_token():
    def step(context):
        return {0: -float(sum(context)), 1: -1.0}

    def always_zero(prompt, count):
        return Completion(prompt, [0] * count, [step(prompt)] * count, 0)

    ours = Completion([1], [0, 1, 0], [step([1]), step([1, 0]), step([1, 0, 1])], 0)
    assert errors_against(always_zero, ours) == [0, 0, 0]
