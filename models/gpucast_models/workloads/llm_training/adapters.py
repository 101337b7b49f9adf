"""A layer's matrices as the modules of ``transformers``, which fuses few, and the adapters on them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.parts import Matrix, Role
from gpucast_data.workloads.lora_targets import ALL_LINEAR

_NAMES: dict[Role, tuple[str, ...]] = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "attention_out": ("o_proj",),
    "latent_down": ("q_a_proj", "kv_a_proj_with_mqa"),
    "latent_up": ("kv_b_proj",),
    "recurrent_in": ("in_proj",),
    "recurrent_out": ("out_proj",),
    "mlp_down": ("down_proj",),
    "shared_down": ("down_proj",),
}
_ENDS: dict[Role, Role] = {"mlp_up": "mlp_down", "shared_up": "shared_down"}
_FUSING_FAMILIES = ("phi3", "gpt2", "gpt_bigcode", "gpt_neox", "falcon", "bloom", "mpt")


class Linear(NamedTuple):
    """One module. It has several ``names`` where its family fuses matrices."""

    matrix: Matrix
    n: int
    names: tuple[str, ...]

    @property
    def k(self) -> int:
        return self.matrix.k

    def is_among(self, targets: tuple[str, ...]) -> bool:
        if ALL_LINEAR in targets:
            return self.matrix.role != "router"
        return any(name in targets for name in self.names)


@lru_cache(maxsize=4096)
def linears(layer: Layer, tp: int, model_type: str) -> tuple[Linear, ...]:
    """All but the routed experts, on one of ``tp`` GPUs."""
    matrices = {matrix.role: matrix for matrix in layer.matrices(tp)}

    def modules(matrix: Matrix) -> Iterator[Linear]:
        names, widths = _NAMES.get(matrix.role, ()), matrix.parts
        if matrix.role in _ENDS:
            is_gated = matrix.n > matrices[_ENDS[matrix.role]].k
            names, widths = ("gate_proj", "up_proj")[not is_gated :], (matrix.n // 2,) * 2
        elif matrix.role == "qkv" and not widths:
            names = ("q_proj",)
        if len(names) != len(widths) or model_type in _FUSING_FAMILIES:
            yield Linear(matrix, matrix.n, names)
        else:
            yield from (Linear(matrix, n, (name,)) for name, n in zip(names, widths, strict=True) if n)

    return tuple(module for matrix in layer.matrices(tp) for module in modules(matrix))
