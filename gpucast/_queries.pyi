# Written by tests/test_answer_types.py from the queries' declarations, for type checkers only.
# A checker reads the op of a dict literal only through a type that names all of its keys.
# fmt: off
# ruff: noqa: E501
from typing import Literal, Required, TypedDict

class KernelQuery(TypedDict, total=False):
    op: Required[Literal["gemm", "attention", "mla", "moe", "conv", "softmax", "norm", "elementwise", "collective"]]
    gpu: object
    m: object
    n: object
    k: object
    batch: object
    tile: object
    dtype: object
    backend: object
    power_limit_w: object
    sm_clock_mhz: object
    q_len: object
    kv_len: object
    heads: object
    kv_heads: object
    head_dim: object
    causal: object
    window: object
    kv_dtype: object
    pattern: object
    stride: object
    grid_width: object
    density: object
    block: object
    projections: object
    kv_lora_rank: object
    rope_dim: object
    q_lora_rank: object
    hidden: object
    tokens: object
    intermediate: object
    experts: object
    top_k: object
    tp: object
    ep: object
    gated: object
    skew: object
    in_channels: object
    out_channels: object
    height: object
    width: object
    kernel_size: object
    padding: object
    groups: object
    rows: object
    cols: object
    kind: object
    elements: object
    inputs: object
    bytes: object
    gpus: object
    gpus_per_node: object
    network_gbps: object

class JobQuery(TypedDict, total=False):
    op: Required[Literal["job"]]
    gpu: object
    profile: object
    tf32: object
    power_limit_w: object
    sm_clock_mhz: object
    steps: object

class LlmInferenceQuery(TypedDict, total=False):
    op: Required[Literal["llm_inference"]]
    gpu: object
    model: object
    input_tokens: object
    output_tokens: object
    gpus_per_node: object
    network_gbps: object
    host_gb_s: object
    usd_per_gpu_hour: object
    power_limit_w: object
    sm_clock_mhz: object
    dtype: object
    kv_dtype: object
    backend: object
    tp: object
    pp: object
    dp: object
    ep: object
    balanced_experts: object
    router: object
    batching: object
    gpu_memory_utilization: object
    max_batch: object
    max_batched_tokens: object
    prefix_cache_hit_rate: object
    speculative_tokens: object
    acceptance_rate: object
    draft_model: object
    offload_weights_gib: object
    offload_cache: object
    host_memory_gib: object
    host_memory_gb_s: object
    ffn_gpus: object
    replicas: object
    prefill: object
    length_cv: object
    system_prompt_tokens: object
    system_prompts: object
    turns: object
    turn_gap_s: object
    samples: object
    concurrency: object
    rate_rps: object
    requests_per_client: object
    equal_lengths: object

class LlmTrainingQuery(TypedDict, total=False):
    op: Required[Literal["llm_training"]]
    gpu: object
    model: object
    gpus: object
    seq_len: object
    gpus_per_node: object
    network_gbps: object
    host_gb_s: object
    usd_per_gpu_hour: object
    power_limit_w: object
    sm_clock_mhz: object
    micro_batch: object
    global_batch: object
    tp: object
    pp: object
    cp: object
    ep: object
    zero: object
    recompute: object
    dtype: object
    framework: object
    sequence_parallel: object
    virtual_stages: object
    lora_rank: object
    optimizer: object
    offload_optimizer: object
    train_tokens: object
    checkpoint_minutes: object
    checkpoint_gb_s: object
    gpu_mtbf_hours: object
    restart_minutes: object

class MlirQuery(TypedDict, total=False):
    op: Required[Literal["mlir"]]
    gpu: object
    text: object
    bytecode: object
    entry: object
    dims: object
    grid: object
    block: object
    trip_count: object
    f32_matmul: object
    fuse_attention: object
    host_launches: object
    backend: object
    power_limit_w: object
    sm_clock_mhz: object
