"""The widths of what ``transformers`` computes between a layer's matrices, for both time and memory."""

from typing import NamedTuple

from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.mixers import SelfAttention
from gpucast_data.llm.parts import Mlp, share
from gpucast_models.workloads.llm_training.plan import TrainingPlan


class EagerShapes(NamedTuple):
    """For one token on one GPU."""

    normed: tuple[int, ...]
    has_rms_norms: bool
    """Those are several operators in 32 bits. A layer norm is one kernel."""
    rotated: tuple[int, ...]
    activated: tuple[tuple[float, bool], ...]
    """Each feed-forward width, and whether it is gated."""

    @staticmethod
    def of(plan: TrainingPlan, layer: Layer) -> "EagerShapes":
        tp, hidden, mixer, moe = plan.job.tp, plan.model.hidden, layer.mixer, layer.moe
        activated: list[tuple[float, bool]] = []
        if isinstance(dense := moe.shared if moe else layer.feed_forward, Mlp):
            activated.append((share(dense.intermediate, tp), dense.gated))
        if moe:
            activated.append((moe.top_k * moe.expert.intermediate / tp, moe.expert.gated))
        # The families with layer norms are those whose MLP has no gate.
        has_rms_norms = all(is_gated for _, is_gated in activated)
        norms = max(len(layer.blocks), has_rms_norms * (layer.vectors // hidden))
        normed, rotated = (hidden,) * norms, tuple[int, ...]()
        if isinstance(mixer, SelfAttention):
            heads = (mixer.local_heads(tp) * mixer.head_dim, mixer.local_kv_heads(tp) * mixer.head_dim)
            normed += heads * (mixer.vectors >= 2 * mixer.head_dim)
            learns_positions = plan.model.other_parameters > hidden * (plan.model.max_positions or hidden)
            rotated = () if learns_positions else heads
        return EagerShapes(normed, has_rms_norms, rotated, tuple(activated))


def loss_chunks(plan: TrainingPlan) -> tuple[int, int]:
    """How many chunks Liger's fused loss takes, and their rows: about the size of one layer's input."""
    rows = share(plan.tokens, max(1, share(plan.model.outputs, plan.model.hidden)))
    rows = min(1 << (rows - 1).bit_length(), plan.tokens)
    return share(plan.tokens, rows), rows
