"""Building one layer of a given kind from a config: its norms, its feed-forward block and its mixer."""

from dataclasses import replace

from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.configs.config import Config
from gpucast_data.llm.configs.layer_kinds import LayerKind
from gpucast_data.llm.mixers import (
    CompressedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Mamba,
    Mixer,
    SelfAttention,
    ShortConv,
)
from gpucast_data.llm.parts import Matrix, Mlp, MoeBlock, share

# DeepSeek's indexer caches its keys in FP8, with one FP32 scale for each.
_INDEX_SCALE_BYTES = 4


def build_layer(config: Config, kind: LayerKind) -> Layer:
    config = replace(config, own={**config.own, **dict(kind.own)})
    hidden, streams = config.size("hidden"), config.count("streams")
    routed = _moe(config, kind) if kind.feed_forward == "moe" else None
    # Gemma's small models gate an embedding of their own into each layer.
    layer_input = (
        (2 * config.count("layer_input_width") + 1) * hidden * bool(config.count("layer_input_width"))
    )
    vectors = _norms(config, kind) * hidden + layer_input
    mixing: tuple[Matrix, ...] = ()
    if rank := config.count("stream_rank"):
        wide = streams * hidden
        mixing = (Matrix("streams", wide, rank + streams, "none"), Matrix("streams", rank, wide, "none")) * 2
        vectors += 2 * wide
    elif streams:
        # Each block weighs the streams as it reads and as it writes, and in most models also mixes them.
        remixed = config.flag("remixes_streams", True)
        weights = (2 + remixed * streams) * streams
        mixing = (Matrix("streams", streams * hidden, weights, "none", bias=True),) * 2
        vectors += 2 * (2 + remixed)
    return Layer(
        mixer=_build_mixer(config, kind) if kind.mixer else None,
        feed_forward=_mlp(config, kind) if kind.feed_forward == "mlp" else routed,
        vectors=vectors,
        streams=mixing,
    )


def _norms(config: Config, kind: LayerKind) -> int:
    """Vectors of the model's width."""
    norms = config.size("norms", 2, minimum=0)
    if config.flag("parallel_blocks") and config.size("parallel_norms", 1 + config.flag("new_decoder")) != 2:
        norms //= 2
    norms += 2 * config.flag("post_norms") + 4 * bool(config.count("residual_block"))
    norms += config.count("moe_norms") * (kind.feed_forward == "moe")
    return norms * (1 + has_norm_bias(config))


def has_norm_bias(config: Config) -> bool:
    return config.flag("norm_bias") or not config.flag("no_bias", True)


def _ffn(config: Config) -> int:
    if "ffn_ratio" in config.known:
        return config.size("ffn", max(1, int(config.ratio("ffn_ratio", 4) * config.size("hidden"))))
    width = share(config.size("ffn"), config.size("ffn_matrices", 1))
    if config.flag("shrinks_ffn"):
        width = max(1, 2 * width // 3)
        if multiplier := config.ratio("ffn_multiplier", 0):
            multiple = config.size("ffn_multiple", 256)
            return share(max(1, int(multiplier * width)), multiple) * multiple
    return width


def _block(config: Config, intermediate: int, hidden: int = 0, bias: str = "mlp_bias") -> Mlp:
    return Mlp(
        hidden=hidden or config.size("hidden"),
        intermediate=intermediate,
        gated=config.flag("gated", True),
        bias=config.flag(bias) or not config.flag("no_bias", True),
        vectors=config.count("activation_weights"),
    )


def _mlp(config: Config, kind: LayerKind) -> Mlp:
    width = config.count("dense_ffn") or _ffn(config)
    return _block(config, 2 * width if kind.borrows and config.flag("double_wide") else width)


def _moe(config: Config, kind: LayerKind) -> MoeBlock:
    hidden, experts, top_k = config.size("hidden"), config.size("experts"), config.size("top_k")
    if top_k > experts:
        raise config.refusal("top_k", f"at most {config.key('experts')} ({experts})")
    width = config.settled("expert_ffn", config.count("expert_ffn") or _ffn(config))
    latent = config.count("expert_hidden")
    shared_width = config.count("shared_ffn") or config.count("shared_experts") * width
    shared = _block(config, shared_width) if shared_width else None
    vectors = experts * config.flag("router_bias") + hidden * config.flag("shared_gate")
    if latent:
        vectors += latent * config.flag("latent_norm") + (latent + hidden) * config.flag("mlp_bias")
    return MoeBlock(
        hidden=hidden,
        experts=experts,
        top_k=top_k,
        expert=_block(config, width, latent, "expert_bias"),
        shared=_mlp(config, kind) if config.flag("shared_is_dense") else shared,
        vectors=vectors,
    )


def _build_mixer(config: Config, kind: LayerKind) -> Mixer:
    match kind.mixer:
        case "linear":
            return _linear_attention(config)
        case "mamba":
            return _mamba(config)
        case "conv":
            hidden, conv = config.size("hidden"), config.size("conv")
            return ShortConv(
                hidden=hidden, conv_kernel=conv, vectors=hidden * (conv + 5 * config.flag("conv_bias"))
            )
    if config.word("layout") == "compressed":
        return _compressed_attention(config, kind)
    return _latent_attention(config, kind) if config.flag("latent") else _attention(config, kind)


def _attention(config: Config, kind: LayerKind) -> SelfAttention:
    def size(fact: str, default: int | None) -> int:
        """Some families have other heads in their full layers than in their sliding ones."""
        usual = config.size(fact, default)
        listed = config.value("layer_overrides") is not None
        return usual if listed or fact in config.own else config.size(f"{kind.mixer}_{fact}", usual)

    hidden, heads = config.size("hidden"), size("heads", None)
    if heads > hidden:
        raise config.refusal("heads", f"at most {config.key('hidden')} ({hidden})")
    values_from_keys = kind.mixer == "full" and config.flag("values_from_keys")
    # Gemma 4's full layers have fewer KV heads only where their keys are their values.
    kv_heads = size("kv_heads", heads) if values_from_keys else config.size("kv_heads", heads)
    if kind.mixer == "sliding" and config.flag("doubles_sliding_kv"):
        kv_heads = config.size("sliding_kv_heads", 2 * config.size("kv_heads"))
    if config.flag("multi_query") and not config.flag("new_decoder"):
        kv_heads = 1
    if heads % kv_heads:
        raise config.refusal("kv_heads", f"a divisor of {config.key('heads')} ({heads})")
    head_dim = size("head_dim", hidden // heads)
    value_dim = size("value_dim", head_dim) if "value_dim" in config.known else head_dim
    span = _span(config, kind)
    qkv_bias = config.flag("qkv_bias") or not config.flag("no_bias", True)
    keyed = not kind.borrows
    norms = {"head": (1 + keyed) * head_dim, "biased": 4 * head_dim, "all": (heads + kv_heads) * head_dim}
    kind_of_norm = config.word("qk_norm")
    vectors = norms[kind_of_norm] if kind_of_norm and config.flag("uses_qk_norm", True) else 0
    vectors += heads * config.flag(f"{kind.mixer}_sinks", config.flag("sinks"))
    if indexer := _indexer(config, kind, config.size("index_block", 1)):
        vectors += 2 * indexer.head_dim
    return SelfAttention(
        hidden=hidden,
        heads=heads,
        kv_heads=config.settled("kv_heads", kv_heads),
        head_dim=head_dim,
        value_dim=value_dim,
        window=span or None,
        chunked=kind.mixer == "chunked" and span > 0,
        causal=not config.flag("encoder"),
        qkv_bias=qkv_bias,
        out_bias=config.flag("out_bias", qkv_bias),
        output_gate=config.flag("output_gate"),
        gate_dim=_gate_dim(config, value_dim),
        values_from_keys=values_from_keys,
        borrows_cache=kind.borrows,
        indexer=indexer,
        vectors=vectors,
    )


def _span(config: Config, kind: LayerKind) -> int:
    """The layer's window, or 0. A family that always has windows ignores Qwen's switch for them."""
    fact = {"sliding": "window", "chunked": "chunk"}.get(kind.mixer)
    if not fact or not (span := config.count(fact)):
        return 0
    always = fact in config.known and "uses_window" not in config.known
    return (
        span if (config.settled("uses_window", True) if always else config.flag("uses_window", True)) else 0
    )


def _gate_dim(config: Config, value_dim: int) -> int:
    if (gate := config.value("gate")) is None or not config.flag("uses_gate", True):
        return 0
    return 1 if gate in (True, "per-head") else value_dim


def _indexer(config: Config, kind: LayerKind, tokens_per_choice: int) -> Indexer | None:
    if kind.mixer != "indexed":
        return None
    head_dim = config.size("index_dim")
    return Indexer(
        heads=config.size("index_heads"),
        head_dim=head_dim,
        top_k=config.size("index_top_k") * tokens_per_choice,
        key_bytes=head_dim + _INDEX_SCALE_BYTES if config.flag("latent") else 2 * head_dim,
        pooled=config.size("index_pooled", 1),
        borrowed=kind.borrows,
    )


def _latent_attention(config: Config, kind: LayerKind) -> LatentAttention:
    hidden, heads, value_dim = config.size("hidden"), config.size("heads"), config.size("value_dim")
    q_rank, kv_rank, rope_dim = config.count("q_rank"), config.size("kv_rank"), config.count("rope_dim")
    vectors = q_rank + kv_rank + heads * config.flag("sinks")
    vectors += config.flag("qkv_bias") * (q_rank + kv_rank + rope_dim + hidden)
    if (index := _indexer(config, kind, 1)) and not index.borrowed:
        # Its keys' norm, and where they are pooled, the gate and the positions that pool them.
        vectors += index.head_dim * (2 + ("index_pooled" in config.known) * (index.pooled + hidden))
    return LatentAttention(
        hidden=hidden,
        heads=heads,
        q_lora_rank=q_rank or None,
        kv_lora_rank=kv_rank,
        nope_dim=config.size("nope_dim"),
        rope_dim=rope_dim,
        value_dim=value_dim,
        indexer=index,
        gate_dim=_gate_dim(config, value_dim),
        vectors=vectors,
    )


def _compressed_attention(config: Config, kind: LayerKind) -> CompressedAttention:
    ratio = 0 if kind.mixer == "sliding" else config.size(f"{kind.mixer}_ratio")
    index = _indexer(config, kind, ratio)
    mixer = CompressedAttention(
        hidden=config.size("hidden"),
        heads=config.size("heads"),
        value_dim=config.size("head_dim"),
        q_lora_rank=config.size("q_rank"),
        rope_dim=config.size("rope_dim"),
        out_groups=config.size("out_groups"),
        out_rank=config.size("out_rank"),
        window=config.size("window"),
        ratio=ratio,
        indexer=index and replace(index, pooled=ratio),
    )
    norms = mixer.q_lora_rank + (1 + bool(ratio)) * mixer.value_dim + (index.head_dim if index else 0)
    return replace(mixer, vectors=mixer.heads + norms + ratio * mixer.compressor_width)


def _stated_state_bytes(config: Config) -> int | None:
    return {"float32": 4, "bfloat16": 2, "float16": 2}.get(config.word("state_dtype"))


def _linear_attention(config: Config) -> LinearAttention:
    hidden, style = config.size("hidden"), config.word("linear")
    if style == "lightning":
        heads = config.size("heads")
        width = config.size("head_dim", max(1, hidden // heads))
        config = replace(config, own={"conv": 1, "linear_key_heads": heads, "linear_key_dim": width})
    heads, width = config.size("linear_key_heads"), config.size("linear_key_dim")
    mixer = LinearAttention(
        hidden=hidden,
        key_heads=heads,
        value_heads=heads if style else config.size("linear_value_heads"),
        key_dim=width,
        value_dim=width if style else config.size("linear_value_dim"),
        head_gates={"lightning": 0, "kimi": 1}.get(style, 2),
        gate_rank=width if style == "kimi" else 0,
        narrow_output_gate=style == "kimi" and not config.flag("full_rank_gate"),
        conv_kernel=config.size("conv"),
        stated_state_bytes=_stated_state_bytes(config),
    )
    if style == "lightning":
        return replace(mixer, vectors=heads * width)
    decays = mixer.value_heads * (1 + (width if style == "kimi" else 1))
    return replace(mixer, vectors=mixer.conv_channels() * mixer.conv_kernel + decays + mixer.value_dim)


def _mamba(config: Config) -> Mamba:
    hidden, state = config.size("hidden"), config.size("state")
    inner = config.count("mamba_inner") or max(1, int(config.ratio("expand", 2) * hidden))
    if config.flag("first_mamba"):
        usual_rank = share(hidden, 16)
        rank = usual_rank if config.value("step_rank") == "auto" else config.size("step_rank", usual_rank)
        heads, groups, small = 0, 0, inner * (state + 1) + config.flag("mamba_norm") * (rank + 2 * state)
    else:
        rank, heads, groups = 0, config.size("mamba_heads"), config.size("mamba_groups")
        inner = heads * config.count("mamba_head_dim") or inner
        small = 3 * heads + inner * config.flag("mamba_norm", True)
    mixer = Mamba(
        hidden=hidden,
        inner=inner,
        state=state,
        heads=heads,
        groups=groups,
        step_rank=rank,
        conv_kernel=config.size("conv"),
        stated_state_bytes=_stated_state_bytes(config),
    )
    small += config.flag("mamba_bias") * mixer.matrices()[0].n
    small += config.flag("mamba_out_bias", config.flag("mamba_bias")) * hidden
    return replace(
        mixer, vectors=mixer.conv_channels() * (mixer.conv_kernel + config.flag("conv_bias", True)) + small
    )
