"""The matrices that get LoRA adapters, named as in PEFT's ``target_modules``."""

from gpucast_data.schema.errors import InputError, shown

ALL_LINEAR = "all-linear"
_QKV = ("q_proj", "k_proj", "v_proj")
_LATENT = ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_MODULES = (*_QKV, "o_proj", *_MLP, *_LATENT, "in_proj", "out_proj")
_STANDS_FOR: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in (ALL_LINEAR, *_MODULES)},
    "all_linear": (ALL_LINEAR,),
    "attention": (*_QKV, "o_proj", *_LATENT),
    "mlp": _MLP,
    # What other families call the same matrices.
    **dict.fromkeys(("qkv_proj", "c_attn", "query_key_value", "wqkv"), _QKV),
    **dict.fromkeys(("c_fc", "fc1", "fc_in", "dense_h_to_4h"), ("up_proj",)),
    **dict.fromkeys(("fc2", "fc_out", "dense_4h_to_h"), ("down_proj",)),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "q_b_proj": ("q_proj",),
    "dense": ("o_proj",),
    "out_proj": ("out_proj", "o_proj"),
    "c_proj": ("o_proj", "down_proj"),
}
_LONGEST_LIST = 1000


def lora_targets(value: object) -> tuple[str, ...]:
    """From a list of names, or text with commas or spaces between them, to Llama's names for them."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple | set) else value
    names = []
    if isinstance(text, str) and len(text) <= _LONGEST_LIST:
        names = text.lower().translate(str.maketrans(dict.fromkeys(",;[]'\"", " "))).split()
    unknown = [name for name in names if name not in _STANDS_FOR]
    if unknown or not names:
        raise InputError(
            "lora_targets",
            f"lora_targets must be {ALL_LINEAR}, attention, mlp or a list of {', '.join(_MODULES)}, "
            f"got {shown(unknown[0] if unknown else value)}.",
        )
    return tuple(sorted({module for name in names for module in _STANDS_FOR[name]}))
