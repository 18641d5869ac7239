# This file lists the options of vLLM 0.35 and of Intel's fork that are not settings of hpu-mm.
# Each option is followed by its no-op values: those that ask for nothing, or for what the engine does anyway.
# A no-op value is always accepted in silence. An option whose first no-op value is false is a switch.
# `python -m tests.support.option_tables` writes the tables of docs/from-vllm.md from this file.

# These options work, and RENAMED in vllm_options.py converts each to a setting.
renamed:
  language_model_only: false
  shutdown_timeout: 0
  task: [auto, generate, transcription]
  convert: [auto, none]
  pooler_config: ~
  override_pooler_config: ~
  profiler_config: ~
  spec_method: ~
  spec_model: ~
  spec_tokens: ~
  speculative_model: ~
  num_speculative_tokens: ~
  ngram_prompt_lookup_min: ~
  ngram_prompt_lookup_max: ~

# These options have no effect. Each heading completes the warning "<option> has no effect in hpu-mm: ...".
accepted:
  every model family is built in, so code from a checkpoint is never run:
    {trust_remote_code: false, code_revision: ~}
  the scheduler always uses chunked prefill, overlaps steps on a card, and fits each step to a bucket:
    {enable_chunked_prefill: false, use_padding_aware_scheduling: false, num_scheduler_steps: 1,
     async_scheduling: false, async_scheduling_depth: ~, multi_step_stream_outputs: false,
     disable_async_output_proc: false, use_v2_block_manager: false, max_num_partial_prefills: 1,
     max_long_partial_prefills: 1, long_prefill_token_threshold: 0, long_prefill_token_threshold_adaptive: false,
     scheduler_delay_factor: 0, disable_chunked_mm_input: false, scheduler_reserve_full_isl: false,
     prefill_schedule_interval: 1, cache_aware_admission_window: 0, cache_aware_admission_threshold: ~,
     watermark: 0, num_lookahead_slots: 0, stream_interval: 1, performance_mode: balanced}
  a preempted sequence is always recomputed, and never swapped to host memory:
    {swap_space: 0, preemption_mode: recompute}
  each rank always loads its shard from the safetensors files, one tensor at a time:
    {weights_load_device: ~, max_parallel_loading_workers: ~, safetensors_load_strategy: ~,
     safetensors_prefetch_num_threads: ~, safetensors_prefetch_block_size: ~, shuffle_safetensors_files: false,
     ignore_patterns: ~, use_tqdm_on_load: false, pt_load_map_location: cpu, allow_deprecated_quantization: false,
     enable_ep_weight_filter: false}
  the option tunes vLLM's compilation, kernels or collectives:
    {compilation_config: ~, optimization_level: ~, cuda_graph_sizes: ~, cudagraph_capture_sizes: ~,
     max_cudagraph_capture_size: ~, max_seq_len_to_capture: ~, attention_backend: ~, attention_config: ~,
     kernel_config: ~, ir_op_priority: ~, linear_backend: auto, moe_backend: auto, monokernel: false,
     mm_encoder_attn_backend: ~, enable_flashinfer_autotune: false, disable_cascade_attn: false,
     disable_custom_all_reduce: false, all2all_backend: ~, split_qkv: false, use_fp64_gumbel: false,
     enable_batch_sharded_sampling: false, enable_shm_tensor_arena: false, enable_cumem_allocator: false,
     jit_monitor_mode: ~, jit_monitor_verbose: false}
  MoE experts are always sharded over the ranks, and the engine decides whether a vision tower is:
    {enable_expert_parallel: false, expert_placement_strategy: linear, mm_encoder_tp_mode: weights,
     enable_multimodal_encoder_data_parallel: false}
  the KV cache and the encoder cache are sized by the memory profile, and keyed by SHA-256:
    {mm_processor_cache_gb: [0, 4], mm_processor_cache_type: lru, disable_mm_preprocessor_cache: false,
     mm_hasher_algorithm: ~, mm_shm_cache_max_object_size_mb: ~, mm_shm_cache_buffer_name: ~,
     prefix_caching_hash_algo: sha256, prefix_cache_retention_interval: ~, prefix_match_unit: ~,
     encoder_cache_size: ~, skip_mm_profiling: false, disable_hybrid_kv_cache_manager: false,
     kv_sharing_fast_prefill: false, swa_bounded_replay: false, enable_extensible_kv_cache: false}
  an FP8 KV cache always computes a scale for each token:
    {calculate_kv_scales: false}
  LoRA adapters always stay in host memory, and may target any linear layer:
    {max_cpu_loras: ~, fully_sharded_loras: false, lora_dtype: auto, lora_extra_vocab_size: 0,
     enable_tower_connector_lora: false, specialize_active_lora: false, lora_split_k_reduction: ~}
  one front-end process prepares all requests:
    {api_server_count: 1, disable_frontend_multiprocessing: false, renderer_num_workers: 1,
     tokenizer_pool_size: 0, tokenizer_pool_type: ~, tokenizer_pool_extra_config: ~, mm_processor_device: auto,
     mm_device_do_normalize: false, mm_tensor_ipc: ~, mm_ipc_gpu_memory_gb: 0}
  structured outputs always use llguidance:
    {guided_decoding_backend: [auto, guidance], guided_decoding_disable_fallback: false,
     guided_decoding_disable_any_whitespace: false}
  the content format that the chat template expects is detected automatically:
    {chat_template_content_format: auto, interleave_mm_strings: false}
  this feature is always on:
    {enable_auto_tool_choice: false, enable_reasoning: false, enable_request_id_headers: false,
     enable_tokenizer_info_endpoint: false, trust_request_mm_kwargs: false,
     enable_server_load_tracking: false, exclude_tools_when_tool_choice_none: false}
  only a server can leave out the cached tokens, which batch files and Python always report:
    {enable_prompt_tokens_details: false}
  prompts and answers are never logged, and successful requests are logged only with enable_log_requests:
    {disable_log_requests: false, uvicorn_log_level: ~, max_log_len: ~, disable_uvicorn_access_log: false,
     disable_access_log_for_endpoints: ~, enable_log_deltas: false, log_error_stack: false}
  the server always exports all of its metrics:
    {disable_log_stats: false, aggregate_engine_logging: false, show_hidden_metrics_for_version: ~,
     kv_cache_metrics: false, kv_cache_metrics_sample: ~, cudagraph_metrics: false, enable_mfu_metrics: false,
     enable_mm_processor_stats: false, enable_logging_iteration_details: false, collect_detailed_traces: ~,
     fingerprint_mode: ~}
  the server has no documentation pages, only /openapi.json:
    {disable_fastapi_docs: false, enable_offline_docs: false}

# These options raise an error. Each heading completes the message "<option> is not supported; ...".
refused:
  use tensor_parallel_size, which also spans hosts with Ray:
    {pipeline_parallel_size: 1, pp_microbatch_min_tokens: ~, prefill_context_parallel_size: 1,
     decode_context_parallel_size: 1, dcp_comm_backend: ~, dcp_q_replicate: false, dcp_kv_cache_interleave_size: 1,
     cp_kv_cache_interleave_size: 1, enable_hc_sp: false, nnodes: 1, node_rank: 0, master_addr: ~, master_port: ~,
     headless: false, headless_client_handshake_address: ~, enable_eplb: false, eplb_config: ~,
     enable_elastic_ep: false, elastic_ep_max_dp_size: ~}
  use data_parallel_size on one host, and replicas with Ray Serve or Kubernetes on several:
    {data_parallel_size_local: 1, data_parallel_rank: ~, data_parallel_start_rank: ~,
     data_parallel_address: ~, data_parallel_rpc_port: ~, data_parallel_backend: mp, data_parallel_hybrid_lb: false,
     data_parallel_external_lb: false, data_parallel_multi_port_external_lb: false,
     data_parallel_coordinator_startup_timeout_seconds: ~, data_parallel_supervisor_port: ~,
     dp_supervisor_probe_interval_s: ~, dp_supervisor_probe_timeout_s: ~, dp_supervisor_probe_failure_threshold: ~,
     dp_sync_interval: ~, disable_nccl_for_dp_synchronization: false, enable_dbo: false, ubatch_size: 0,
     dbo_decode_token_threshold: ~, dbo_prefill_token_threshold: ~, dbo_schedule: ~}
  run whole replicas, as prefill, decode and encoding cannot be disaggregated:
    {kv_transfer_config: ~, kv_events_config: ~, ec_transfer_config: ~, ec_events_config: ~, ec_manager_config: ~,
     max_num_inflight_kv_loads: ~, max_async_kv_loads_per_step: ~, mm_encoder_only: false, mm_tensor_refs_config: ~,
     tokens_only: false, enable_scale_out: false}
  read the totals of speculative decoding from /metrics:
    {per_request_spec_decode_metrics: false}
  to fit a model in memory, use quantization fp8, kv_cache_dtype fp8 or tensor_parallel_size:
    {cpu_offload_gb: 0, cpu_offload_params: ~, offload_backend: auto, offload_group_size: 0,
     offload_num_in_group: 1, offload_prefetch_step: 1, offload_params: ~, kv_offloading_size: 0,
     kv_offloading_backend: ~, quantization_config: ~, kv_cache_dtype_skip_layers: ~, mm_encoder_attn_dtype: ~,
     mm_encoder_fp8_scale_path: ~, mm_encoder_fp8_scale_save_path: ~, mm_encoder_fp8_scale_save_margin: ~}
  use num_gpu_blocks_override to size the KV cache: {kv_cache_memory_bytes: ~}
  limit the load with max_num_seqs, max_num_batched_tokens, max_queue and max_queue_bytes:
    {max_num_active_seqs: ~, max_num_scheduled_tokens: ~, max_num_queued_reqs: ~, max_num_queued_tokens: ~,
     max_tokenize_tokens: ~}
  detect hangs with worker_timeout and a liveness probe on /live:
    {distributed_timeout_seconds: ~, cpu_distributed_timeout_seconds: ~, watchdog_config: ~,
     enable_fault_tolerance: false, fault_tolerance_config: ~}
  set HABANA_VISIBLE_DEVICES, or start the engine under numactl:
    {device_ids: ~, numa_bind: false, numa_bind_nodes: ~, numa_bind_cpus: ~}
  set HF_TOKEN, or run `hf auth login`: {hf_token: [~, true]}
  use hf_overrides to change the model's config:
    {rope_scaling: ~, rope_theta: ~, hf_config_path: ~, disable_sliding_window: false}
  give a model in Hugging Face's layout, with safetensors and tokenizer.json:
    {tokenizer_mode: [auto, hf], config_format: [auto, hf], model_impl: [auto, vllm], model_weights: ~,
     model_loader_extra_config: ~, skip_tokenizer_init: false}
  use vLLM for such models, as docs/models.md lists all that run here:
    {enable_flash_late_interaction: false, max_lora_cls_labels: ~, diffusion_config: ~,
     engram_config: ~, mamba_config: ~, mamba_cache_dtype: auto, mamba_ssm_cache_dtype: auto, mamba_block_size: ~,
     mamba_backend: ~, mamba_ssu_algorithm: ~, mamba_prefill_backend: ~, mamba_cache_philox_rounds: 0,
     enable_mamba_cache_stochastic_rounding: false, enable_mamba_shared_prefix_checkpoint: false,
     use_replayssm: false, replayssm_buffer_len: ~, gdn_prefill_backend: ~, kda_prefill_backend: ~,
     kda_decode_backend: ~, sparse_indexer_topk_backend: ~, cohere_is_reasoning_model: false, cohere_format: ~,
     override_neuron_config: ~}
  send text, token ids or media, as the engine does not accept embeddings as input:
    {enable_prompt_embeds: false, enable_mm_embeds: false}
  sample fewer frames with media_io_kwargs: {video_pruning_rate: 0, video_pruning_method: ~}
  use lora_modules with plain LoRA adapters, or merge_lora for an adapter that changes more than linear layers:
    {default_mm_loras: ~, lora_target_modules: ~, enable_lora_bias: false, enable_lora_embedding_modules: false,
     long_lora_scaling_factors: ~, max_expert_lora_rank: ~, enable_mixed_moe_lora_format: false,
     enable_moe_shared_loras: false, qlora_adapter_name_or_path: ~, enable_prompt_adapter: false,
     prompt_adapters: ~, max_prompt_adapters: 1, max_prompt_adapter_token: 0}
  leave the option out, as tool calls in the gemma4, hermes, llama3_json, mistral, pythonic and qwen3_coder formats are always parsed:
    {tool_call_parser: [gemma4, hermes, llama3_json, llama4_json, llama4_pythonic, mistral, pythonic, qwen3_coder,
                        qwen3_xml],
     tool_parser_plugin: ~, tool_strict_level: ~, tool_server: ~}
  use reasoning_parser and default_chat_template_kwargs:
    {reasoning_parser_plugin: ~, reasoning_config: ~, reasoning_effort_map: ~,
     anthropic_disabled_thinking_effort: auto, response_role: assistant}
  use chat_template, as a template is a program, which a request may not supply: {trust_request_chat_template: false}
  use a request's logit_bias, bad_words, allowed_token_ids or structured_outputs:
    {logits_processors: ~, logits_processor_pattern: ~, masked_token_ids: ~, watermark_config: ~,
     structured_outputs_config: ~, guided_decoding_disable_additional_properties: false}
  leave the option out, as replies hold the model's raw logprobs and none of its internal state:
    {logprobs_mode: raw_logprobs, return_sampling_mask: false, enable_return_routed_experts: false,
     aux_output_config: ~, enable_trace_replay: false, fingerprint_value: ~}
  give the option to a server, or read a result's metrics in Python: {enable_per_request_metrics: false}
  ask for stream_options.include_usage in the request: {enable_force_include_usage: false}
  stop the engine and start a new one, which a recipe_cache makes faster:
    {enable_sleep_mode: false, sleep_mode_backend: ~, sleep_mode_offload_cudagraph: false,
     sleep_preserve_parameter_names: ~, enable_nccl_comm_suspend: false, checkpoint_prepare_on_startup: false,
     weight_transfer_config: ~}
  leave the option out, as hpu-mm does not load vLLM's plug-ins:
    {worker_cls: auto, worker_extension_cls: ~, scheduler_cls: ~, io_processor_plugin: ~,
     model_class_overrides: ~, additional_config: ~, fail_on_environ_validation: false}
  use log_level, log_format, otlp_traces_endpoint and profile_dir:
    {logging_config: ~, log_config_file: ~, enable_log_outputs: false, custom_histogram_buckets: ~,
     enable_layerwise_nvtx_tracing: false, ray_workers_use_nsight: false, enable_metrics: false}
  put a proxy in front of the server:
    {uds: ~, grpc: false, grpc_port: ~, middleware: ~, allow_credentials: false, allowed_methods: ['["*"]', ["*"]],
     allowed_headers: ['["*"]', ["*"]], enable_ssl_refresh: false, sse_keep_alive_interval: 0,
     h11_max_incomplete_event_size: ~, h11_max_header_count: ~}
