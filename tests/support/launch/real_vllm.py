"""A node's command, through vLLM's own parser, config, model classes and KV planner.

Call these inside a rank of the zygote.
"""

from tests.support.builds import build


def serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def config_of(argv, parser=None):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args

    arguments = (parser or serve_parser()[0]).parse_args(list(argv[1:]))
    validate_parsed_serve_args(arguments)
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
        headless=arguments.headless
    )


def allocated(config):
    """The bytes of parameters and of buffers on the meta device, as a worker would keep them."""
    import torch
    from vllm.distributed import get_pp_group
    from vllm.model_executor.models.utils import build_target_embed_for_drafter

    models = [build(config, device="meta")]
    with torch.device("meta"):
        torch.set_default_dtype(config.model_config.dtype)
        build_target_embed_for_drafter(models[0], config)
        torch.set_default_dtype(torch.float32)
    if config.speculative_config and get_pp_group().is_last_rank:
        models.append(build(config, draft=True, device="meta"))
    shared = ("embed_tokens.weight", "head.weight")  # a draft takes the target's, once loaded
    parameters = [
        parameter
        for model in models
        for name, parameter in model.named_parameters()
        if model is models[0] or not name.endswith(shared)
    ]
    modules = [module for model in models for module in model.modules()]
    held = [t for m in modules for t in (*m.buffers(recurse=False), *vars(m).values())]
    if not get_pp_group().is_first_rank:  # the runner keeps these
        batch = config.scheduler_config.max_num_batched_tokens
        held += (
            models[0]
            .make_empty_intermediate_tensors(batch, torch.bfloat16, "meta")
            .tensors.values()
        )
    buffers = {id(t): t for t in held if type(t) is torch.Tensor}
    return sum(p.nbytes for p in parameters), sum(t.nbytes for t in buffers.values())


def cache_layers(config):
    layers = config.compilation_config.static_forward_context
    cached = {n: layer for n, layer in layers.items() if hasattr(layer, "get_kv_cache_config")}
    return {n: found for n, layer in cached.items() if (found := layer.get_kv_cache_config(config))}


def requests_held(config, layers, memory, length):
    """How many prompts of this length vLLM's own scheduler keeps decoding at once."""
    from vllm import SamplingParams
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    config.cache_config.kv_cache_layout = "BLHNC"
    groups = get_global_kv_cache_groups(config, [layers])
    planned, _ = plan_kv_cache(config, [layers], [memory], groups)
    config.cache_config.num_gpu_blocks = planned.num_blocks
    sizes = resolve_kv_cache_block_sizes(planned, config)
    scheduler = Scheduler(config, planned, StructuredOutputManager(config), *sizes)
    endless = SamplingParams(max_tokens=length, ignore_eos=True)
    for number in range(config.scheduler_config.max_num_seqs):
        scheduler.add_request(Request(str(number), [number] * (length - 255), endless, None))
    decoding = 0
    while decoding < 3:  # steps in a row that admit no further request
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        done = [scheduler.requests[n].num_computed_tokens >= length - 255 for n in names]
        output = ModelRunnerOutput(names, [[1] * is_done for is_done in done])
        scheduler.update_from_output(step, output)
        decoding = decoding + 1 if step.total_num_scheduled_tokens == len(names) else 0
    return len(scheduler.running)


def kv_cache(config, layers_by_stage, memory_by_stage):
    """The blocks, the tokens and each stage's bytes in a block."""
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

    config.cache_config.kv_cache_layout = "BLHNC"  # the engine's choice for V4's backends
    groups = get_global_kv_cache_groups(config, layers_by_stage)
    planned, _ = plan_kv_cache(config, layers_by_stage, memory_by_stage, groups)
    tokens, _ = get_kv_cache_capacity(config, planned)
    return planned.num_blocks, tokens, [stage.bytes_per_block for stage in planned.pipeline_stages]
