"""How a model is split across GPUs: the kinds of split, their rules, and each engine's flags for them.

A new kind of split is a field of Parallelism. A query takes it by declaring a field of that name.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import lru_cache

from gpucast_data.llm.architecture import Architecture
from gpucast_data.llm.mixers import CompressedAttention, Heads, LinearAttention, Mamba, SelfAttention
from gpucast_data.llm.parts import Mlp
from gpucast_data.schema.errors import InputError

_WIDEST_SUGGESTED_TP = 8

Flaws = Iterator[InputError]
"""Each reason why something would not start. Callers mostly take the first."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Parallelism:
    """Tensor, pipeline, data, context and expert parallelism. ``ep`` reuses the others' GPUs."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1

    @staticmethod
    def of(query: object) -> "Parallelism":
        """From the kinds of split that a query declares."""
        return _split_of(Parallelism, *map(vars(query).get, SPLIT_KINDS))

    def filling(self, gpus: int) -> "Parallelism":
        """With as many data-parallel replicas as make ``gpus`` in all."""
        if gpus % self.gpus:
            raise InputError("gpus", f"gpus must be a multiple of tp * pp * cp ({self.gpus}), got {gpus}.")
        if gpus // self.pp % self.ep:
            message = f"ep must divide the GPUs of a pipeline stage ({gpus // self.pp}), got {self.ep}."
            raise InputError("ep", message)
        return replace(self, dp=gpus // self.gpus)

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def in_a_layer(self) -> "Parallelism":
        """Only what splits a layer's weights, so that pipelines and replicas share a layer's cached costs."""
        return Parallelism(tp=self.tp, ep=self.ep)

    @property
    def expert_hosts(self) -> int:
        """The GPUs over which a layer's experts are spread, whatever ``ep`` is."""
        return self.tp

    @property
    def expert_tp(self) -> int:
        """Expert parallelism reuses the experts' hosts. Those left over split each expert."""
        return max(1, self.expert_hosts // self.ep)

    @property
    def replicas(self) -> int:
        """GPUs that hold the same weights, other than routed experts."""
        return self.dp * self.cp

    @property
    def expert_replicas(self) -> int:
        """GPUs that hold the same routed experts."""
        return max(1, self.gpus // (self.pp * self.ep * self.expert_tp))

    @property
    def key(self) -> str:
        """A served model's split, as bundles store it."""
        return f"tp{self.tp} pp{self.pp} ep{self.ep}" + f" dp{self.dp}" * (self.dp > 1)

    @property
    def words(self) -> str:
        """Such as "tp 8 and pp 2"."""
        return UNSPLIT._words_for(self) or "one GPU"

    def flags(self, backend: str, model: Architecture) -> dict[str, int]:
        """How an engine's command is told this split. True is a switch, and False is left out."""
        tp, pp, dp, ep = self.tp, self.pp > 1 and self.pp, self.dp > 1 and self.dp, self.ep
        # To SGLang and TensorRT-LLM, tp counts all the GPUs of a stage.
        stage = self.tp * self.dp
        return {
            "vllm": {
                "tensor-parallel-size": tp,
                "pipeline-parallel-size": pp,
                "data-parallel-size": dp,
                "enable-expert-parallel": ep > 1,
            },
            "sglang": {"tp-size": stage, "pp-size": pp, "attn-dp-size": dp, "ep-size": ep > 1 and ep},
            "trtllm": {
                "tp_size": stage,
                "pp_size": pp,
                "ep_size": bool(model.experts) and ep,
                "enable_attention_dp": bool(dp),
            },
        }[backend]

    def sequence_multiple(self, *, sequence_parallel: bool) -> int:
        """What a trained sequence's length is a multiple of. A ``cp`` GPU takes a part from each end."""
        return math.lcm(self.cp * (self.tp if sequence_parallel else 1), 2 * self.cp if self.cp > 1 else 1)

    def flaws(self, model: Architecture) -> Flaws:
        """What no engine or trainer can do."""
        tp, pp, ep = self.tp, self.pp, self.ep
        if pp > model.layers:
            yield InputError("pp", f"pp must be at most the model's layers ({model.layers}), got {pp}.")
        if ep > 1 and not model.experts:
            yield InputError("ep", f"ep must be 1 for a model without experts, got {ep}.")
        if ep > max(model.experts, 1):
            yield InputError("ep", f"ep must be at most the model's experts ({model.experts}), got {ep}.")
        for name, count, is_copied in _split_sizes(model) if tp > 1 else ():
            if count % tp and not (is_copied and tp % count == 0):
                verb = "divide, or be a multiple of," if is_copied else "divide"
                yield InputError("tp", f"tp must {verb} the model's {name} ({count:,}), got {tp}.")

    def check(self, flaws_of: Callable[["Parallelism"], Flaws], taker: str) -> None:
        """Raise the first flaw, with the nearest split that has none."""
        if (flaw := next(flaws_of(self), None)) is None:
            return
        taken = (other for other in self._neighbours() if next(flaws_of(other), None) is None)
        if (nearest := next(taken, None)) is None:
            raise flaw
        advice = f"The nearest layout that {taker} takes has {self._words_for(nearest)}."
        if nearest.gpus < self.gpus and (even := next((it for it in taken if it.gpus == self.gpus), None)):
            advice += f" It also takes {self._words_for(even)}."
        raise InputError(flaw.field, f"{flaw.message} {advice}", flaw.code)

    def changes_to(self, other: "Parallelism") -> dict[str, int]:
        """The fields of a query to set, to turn this split into the other."""
        return {kind: new for kind in SPLIT_KINDS if (new := getattr(other, kind)) != getattr(self, kind)}

    def _neighbours(self) -> list["Parallelism"]:
        """Those that change the fewest fields come first, and of those the nearest in size."""

        def distance(other: Parallelism) -> tuple[float, ...]:
            moves = [abs(math.log(getattr(other, name) / getattr(self, name))) for name in SPLIT_KINDS]
            return sum(map(bool, moves)), abs(math.log(other.gpus / self.gpus)), sum(moves), -other.ep

        widths = {
            self.tp,
            *_divisors(self.tp),
            *(2**n for n in range(max(self.tp, _WIDEST_SUGGESTED_TP).bit_length())),
        }
        others = {
            replace(self, tp=tp, pp=pp, ep=ep)
            for tp in widths
            for pp in {*_divisors(self.pp), max(self.tp * self.pp // tp, 1)}
            for ep in {*_divisors(self.ep), *_divisors(replace(self, tp=tp).expert_hosts)}
        }
        return sorted(others - {self}, key=lambda other: (distance(other), other.tp, other.pp))

    def _words_for(self, other: "Parallelism") -> str:
        return " and ".join(f"{kind} {count}" for kind, count in self.changes_to(other).items())


@dataclass(frozen=True, kw_only=True, slots=True)
class ServedSplit(Parallelism):
    """A server's ``dp`` groups each run attention for their own requests, but share one set of experts."""

    @staticmethod
    def of(query: object) -> Parallelism:
        return _split_of(ServedSplit, *map(vars(query).get, SPLIT_KINDS))

    @property
    def in_a_layer(self) -> Parallelism:
        return replace(self, pp=1)

    @property
    def expert_hosts(self) -> int:
        return self.tp * self.dp


SPLIT_KINDS = tuple(field.name for field in fields(Parallelism))
UNSPLIT = Parallelism()


@lru_cache(maxsize=1024)
def _split_of(split: type[Parallelism], *ways: int | None) -> Parallelism:
    return split(**{kind: count or 1 for kind, count in zip(SPLIT_KINDS, ways, strict=True)})


def _split_sizes(model: Architecture) -> Iterator[tuple[str, int, bool]]:
    """What ``tp`` deals out, and whether GPUs hold copies where there are too few."""
    for group in model.groups:
        mixer, block = group.layer.mixer, group.layer.feed_forward
        if isinstance(mixer, Heads):
            yield "attention heads", mixer.heads, False
        if isinstance(mixer, SelfAttention):
            yield "KV heads", mixer.kv_heads, True
        if isinstance(mixer, CompressedAttention):
            yield "groups of attention heads", mixer.out_groups, False
        if isinstance(mixer, LinearAttention):
            yield "linear attention heads", math.gcd(mixer.key_heads, mixer.value_heads), False
        if isinstance(mixer, Mamba):
            yield ("Mamba heads", mixer.heads, False) if mixer.heads else ("Mamba width", mixer.inner, False)
            if mixer.groups > 1:
                yield "Mamba groups", mixer.groups, False
        if mlp := block if block is None or isinstance(block, Mlp) else block.shared:
            yield "MLP width", mlp.intermediate, False


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
