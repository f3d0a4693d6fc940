"""`vllm-ds4 plan`."""

import atexit
import gc
import shlex
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vllm_ds4_overlay.base.drafts import FIX_BY_OPTION, Draft, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import parse_bytes
from vllm_ds4_overlay.hardware.cards import CARDS, find_card
from vllm_ds4_overlay.models import RELEASES, default_checkpoint
from vllm_ds4_overlay.sharding.plan import Layout

MOST_RANKS = 128
_MOST_GPUS = 32


class DraftChoice(StrEnum):
    AUTO = "auto"
    NONE = "none"
    MTP = "mtp"
    DSPARK = "dspark"

    @property
    def named(self) -> Draft | None:
        return Draft.__members__.get(self.name)


LayoutOption = Annotated[Layout, typer.Option(case_sensitive=False, help="Routed-expert layout.")]
BackendOption = Annotated[
    str, typer.Option(metavar="NAME", help="vLLM's --moe-backend, or a profile's BACKEND.")
]
DraftOption = Annotated[
    DraftChoice, typer.Option(case_sensitive=False, help="auto is the checkpoint's own.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def _option(metavar: str, text: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=text)


def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A folder with config.json, a hub id, or a built-in name: "
            f"{', '.join(name.partition('/')[2] for name in RELEASES)}.",
        ),
    ] = default_checkpoint(Draft.DSPARK),
    tp: Annotated[
        int | None,
        typer.Option(
            min=1, max=MOST_RANKS, help="Tensor-parallel size; without it, compare sizes."
        ),
    ] = None,
    pp: Annotated[int, typer.Option(min=1, max=64, help="Pipeline stages.")] = 1,
    layout: LayoutOption = Layout.AUTO,
    moe_backend: BackendOption = "auto",
    draft: DraftOption = DraftChoice.AUTO,
    gpu: Annotated[
        str | None, _option("NAME", f"The card, for its chip and its memory: {', '.join(CARDS)}.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_GPUS, help="How many GPUs; compares their splits."),
    ] = None,
    gpu_memory: Annotated[
        str | None, _option("SIZE[,...]", "Of every GPU, or of each GPU or stage: 96GiB.")
    ] = None,
    gpu_mem: Annotated[
        str | None,
        _option("FRACTION", "The share to use; by default all.", "--gpu-memory-utilization"),
    ] = None,
    max_model_len: Annotated[str | None, _option("TOKENS", "The context that must fit.")] = None,
    max_batched: Annotated[
        str | None, _option("TOKENS", "Tokens in a batch.", "--max-num-batched-tokens")
    ] = None,
    max_num_seqs: Annotated[str | None, _option("COUNT", "Sequences in a batch.")] = None,
    kv_cache_memory: Annotated[str | None, _option("SIZE", "A fixed KV cache on each GPU.")] = None,
    reserve: Annotated[
        str | None, _option("SIZE", "Replaces the estimate of workspaces and activations.")
    ] = None,
    profile: Annotated[
        Path | None, _option("FILE", "Write the answer as a new profile.", "--write-profile")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what fits your GPUs and how to split it, before any download."""
    from vllm_ds4_overlay.base import values
    from vllm_ds4_overlay.checkpoint.source import find_config
    from vllm_ds4_overlay.cli import plan_report, plan_splits
    from vllm_ds4_overlay.estimate.advice import alternatives
    from vllm_ds4_overlay.estimate.fit import Budget, estimate
    from vllm_ds4_overlay.estimate.footprint import ShardingChoices
    from vllm_ds4_overlay.estimate.host import HostTables
    from vllm_ds4_overlay.estimate.splits import compare_sizes, compare_splits
    from vllm_ds4_overlay.hardware.backends import read_backend
    from vllm_ds4_overlay.hardware.gpu_set import SHARE_BESIDE_THE_HOST, GpuSet
    from vllm_ds4_overlay.launch.written_profile import write_profile
    from vllm_ds4_overlay.models import read_model
    from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
    from vllm_ds4_overlay.policy.refusals import check_request
    from vllm_ds4_overlay.sharding.plan import Parallelism

    # The last collection would take a tenth of this command, which leaves no file for it to close.
    atexit.register(gc.freeze)
    card = None if gpu is None else find_card(gpu)
    sizes = values.option("--gpu-memory", gpu_memory, values.read_sizes)
    gpu_set = GpuSet.named(card, sizes or ())
    backend, found = read_backend(moe_backend), read_model(find_config(model))
    runs_on = LAUNCH_RULES[type(found)].runs_on
    if gpus and (tp or pp > 1):
        raise BadInputError("--gpus compares every split of the GPUs; drop it, or --tp and --pp")
    if not (gpu_set.sizes or tp or pp > 1):
        gpu_set = GpuSet.of_this_host(gpus, runs_on)
        gpus = gpus or len(gpu_set.sizes)
        if profile and not gpu_set.sizes:
            raise BadInputError(
                "nvidia-smi shows no GPU on this host; name the cards, as in --gpu h100 --gpus 3"
            )
        for unused in gpu_set.left_out:
            typer.echo(f"{unused} is left out: it is too small, or has no kernel.", err=True)
    if gpus and len(gpu_set.sizes) not in (1, gpus):
        raise BadInputError(f"say what the {gpus} GPUs are, with --gpu NAME or --gpu-memory SIZE")
    share = values.option("--gpu-memory-utilization", gpu_mem, values.read_fraction)
    budget = Budget(
        gpu_set.sizes,
        share or (SHARE_BESIDE_THE_HOST if gpu_set.integrated else None),
        values.option("--max-num-batched-tokens", max_batched, values.read_length),
        values.option("--max-model-len", max_model_len, values.read_length),
        values.option("--kv-cache-memory", kv_cache_memory, values.read_memory),
        values.option("--reserve", reserve, parse_bytes),
        max_num_seqs=values.option("--max-num-seqs", max_num_seqs, values.read_length),
    )
    if (budget.max_num_seqs or 0) > (budget.max_batched or values.LONGEST):
        raise BadInputError("a batch needs a token for each sequence; lower --max-num-seqs")
    if not runs_on(gpu_set.chip):
        raise BadInputError(f"there is no {found.NAME} attention kernel for the {gpu_set.names[0]}")
    if gpu_set.integrated and (gpus or profile) and any(HostTables.of(found, 1).exact):
        raise BadInputError(
            f"{found.NAME} needs host memory beside the GPU's, which the {gpu_set.names[0]} lacks, "
            "so nothing is recommended; --tp N shows the figures"
        )
    if fault := wrong_draft(draft.named, found.draft, FIX_BY_OPTION):
        raise BadInputError(f"{model} {fault}")
    drafting = found.can_draft if draft is DraftChoice.AUTO else draft is not DraftChoice.NONE
    sharding = ShardingChoices(1, 1, drafting, layout, backend, chip=gpu_set.chip)
    request = sharding.request(found, gpu_set.known_chip)
    check_request(request)
    if not gpus and tp is None and len(budget.cards) > 1 and len(budget.cards) % pp == 0:
        tp = len(budget.cards) // pp if pp == 1 or len(budget.cards) > pp else None
    if profile and not (gpu_set.sizes and (gpus or tp)):
        raise BadInputError("--write-profile needs --gpu NAME, with --gpus N or --tp N")
    sharding = replace(sharding, tp=tp or 1, pp=pp)
    if not (gpus or tp):
        estimates, refused = compare_sizes(found, sharding, budget)
        plan_report.compare(model, estimates, refused, as_json)
        raise typer.Exit(all(one.fits is False for one in estimates))
    splits = gpus and compare_splits(found, sharding, budget, gpus, draft is DraftChoice.AUTO)
    best = splits.recommended if splits else estimate(found, sharding, budget)
    check_request(replace(request, parallel=Parallelism(best.sharding.tp)))
    if profile and best.fits:
        write_profile(profile, model, best, gpu_set)
    asked = replace(sharding, tp=gpus or sharding.tp)
    advice = alternatives(found, asked, budget) if best.fits is False else []
    if splits:
        plan_splits.show(model, gpu_set.describe(len(best.gpus)), splits, advice, as_json)
    else:
        plan_report.show(model, best, advice, as_json)
    if not as_json and best.fits and (profile or splits):
        print("\n" + _next_step(profile, nodes=len(best.gpus) if gpu_set.integrated else 1))
    raise typer.Exit(best.fits is False)


def _next_step(profile: Path | None, nodes: int) -> str:
    if profile is None:
        return "--write-profile FILE saves this."
    path = shlex.quote(str(profile.absolute()))
    if nodes > 1:
        return f"Put your nodes' addresses in it, and start them with: vllm-ds4 supervise {path}"
    return f"Start it with: vllm-ds4 serve {path}"
