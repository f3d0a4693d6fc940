"""What the plugin imports from vLLM and reads on its objects, grouped by when it is checked.

A group is checked only once its modules are needed anyway, since some take seconds to import. An
architecture's adapter lists its own. A test finds every use by mypy's types, and fails if one is
missing here.
"""

from vllm_ds4_overlay.plugin.hooks import uses

# In every vLLM process.
START = uses("""
    vllm:ModelRegistry models
    vllm.model_executor.models.registry:_BaseRegisteredModel inspect_model_cls load_model_cls
    vllm.engine.arg_utils:EngineArgs tensor_parallel_size data_parallel_size
        prefill_context_parallel_size enable_expert_parallel enable_eplb all2all_backend block_size
        reasoning_parser structured_outputs_config
    vllm.config:VllmConfig attention_config cache_config compilation_config instance_id
        kernel_config kv_transfer_config load_config lora_config model_config num_speculative_tokens
        parallel_config quant_config scheduler_config speculative_config weight_transfer_config
    vllm.config:ModelConfig dtype enable_sleep_mode get_hidden_size get_model_arch_config hf_config
        hf_config_path hf_overrides hf_text_config model model_arch_config model_weights
        multimodal_config quantization revision runner_type skip_tokenizer_init tokenizer
    vllm.config:ParallelConfig tensor_parallel_size data_parallel_size prefill_context_parallel_size
        enable_expert_parallel enable_eplb all2all_backend disable_custom_all_reduce
        enable_elastic_ep distributed_executor_backend use_ubatching pipeline_parallel_size
        decode_context_parallel_size enable_batch_sharded_sampling
    vllm.config:KernelConfig enable_flashinfer_autotune linear_backend linear_backend_per_quant
        moe_backend
    vllm.config:SpeculativeConfig draft_model_config method model moe_backend
    vllm.config:LoadConfig download_dir ignore_patterns load_format
    vllm.config:AttentionConfig backend
    vllm.config:CacheConfig cache_dtype
    vllm.config:MultiModalConfig mm_encoder_only
    vllm.config:SchedulerConfig max_num_seqs
    vllm.config:StructuredOutputsConfig reasoning_parser
    vllm.platforms.interface:Platform get_device_capability get_device_name is_cuda is_rocm
    vllm.platforms:current_platform
    vllm.config:get_current_vllm_config_or_none
    vllm.transformers_utils.repo_utils:get_hf_file_to_dict model= revision=
""")
PARSER_REGISTRY = uses("""
    vllm.reasoning:ReasoningParserManager.lazy_parsers
    vllm.reasoning:ReasoningParserManager.register_lazy_module name= module_path= class_name=
""")
# Where the config of one of our models is made.
FRONT_END = uses("""
    vllm:envs VLLM_API_KEY VLLM_USE_RUST_FRONTEND
    vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware verify_token
    vllm.tool_parsers:ToolParserManager.register_lazy_module name= module_path= class_name=
""")
# In a worker of one of our models, at any size.
HOST_CHECK = uses("""
    vllm.v1.worker.worker_base:WorkerWrapperBase vllm_config worker
    vllm.v1.worker.worker_base:WorkerBase local_rank
""")
PEER_ACCESS = uses("""
    vllm:envs VLLM_BATCH_INVARIANT
    vllm.config:CompilationConfig pass_config
    vllm.config:PassConfig fuse_allreduce_rms
    vllm.distributed:GroupCoordinator cpu_group device device_communicator rank_in_group world_size
    vllm.distributed:get_world_group
    vllm.distributed:set_custom_all_reduce enable=
""")
IN_WORKER = uses("""
    vllm.distributed:get_tp_group
    vllm:envs VLLM_DISABLE_PYNCCL
    vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce _IS_CAPTURING
    vllm.model_executor.layers.fused_moe:RoutedExperts layer_name moe_config
    vllm.model_executor.layers.fused_moe:FusedMoEConfig moe_parallel_config
    vllm.model_executor.layers.fused_moe:FusedMoEParallelConfig tp_size
    vllm.model_executor.model_loader.weight_utils:download_weights_from_hf revision=
        ignore_patterns=
    vllm.model_executor.model_loader.weight_utils:maybe_download_from_modelscope revision=
""")
# Before a planned model is constructed.
BUILDING = uses("""
    vllm.distributed: get_ep_group get_tensor_model_parallel_world_size
    vllm.model_executor.layers.fused_moe:FusedMoEConfig num_experts intermediate_size
        intermediate_size_per_partition intermediate_size_per_partition_unpadded
    vllm.model_executor.model_loader.reload.types:WeightReloadValidator validate_weight_reload
    vllm.model_executor.models.utils: extract_layer_index
    vllm.model_executor.layers.fused_moe:RoutedExperts._get_quant_method prefix= quant_config=
        moe_config=
    vllm.model_executor.models.utils:build_target_embed_for_drafter vllm_config= prefix=
    vllm.model_executor.utils:copy_weight_ dst= src=
""")
# In a worker that uses our all-reduce.
ALL_REDUCE = uses("""
    vllm.config:get_current_vllm_config
    vllm.distributed:get_tp_group
    vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator cpu_group= device=
        unique_name= cpu_group device rank_in_group all_reduce destroy ca_comm
    vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce capture disabled
    vllm.device_allocator.alloc_conf:non_expandable_allocations
    vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator cpu_group= device=
        unique_name= cpu_group device rank_in_group all_reduce destroy
""")
# Under the supervisor.
HEARTBEAT = uses("""
    vllm.distributed: get_tp_group
    vllm.config:ParallelConfig data_parallel_index world_size_across_dp
    vllm.v1.core.sched.output:SchedulerOutput total_num_scheduled_tokens
    vllm.v1.engine.core:EngineCoreProc vllm_config
    vllm.v1.executor.multiproc_executor:WorkerProc rank worker
""")
ALL = (
    *(*START, *PARSER_REGISTRY, *FRONT_END, *HOST_CHECK, *PEER_ACCESS, *IN_WORKER),
    *(*BUILDING, *ALL_REDUCE, *HEARTBEAT),
)
