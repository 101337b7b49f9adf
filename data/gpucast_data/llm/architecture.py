"""A language model as groups of identical layers. Everything here is frozen and hashable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.llm.mixers import Mixer
from gpucast_data.llm.parts import Matrix, Mlp, MoeBlock, Role, share
from gpucast_data.schema.notices import Notice

PLAIN_DTYPES = ("bf16", "fp16", "fp32", "tf32")
"""The formats that all of a model's weights can take. The others are for its large matrices."""

NEVER_QUANTISED: frozenset[Role] = frozenset({"router", "compressor", "streams"})


class Format(NamedTuple):
    """How a matrix is stored. ``kernel`` is the dtype that it is costed as, which its activations decide."""

    dtype: str
    kernel: str
    weight_bytes: float
    block: tuple[int, int]


@cache
def usual_format(dtype: str) -> Format:
    return Format(dtype, dtype, DTYPES[dtype].weight_bytes, DTYPES[dtype].block)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A mixer, then a feed-forward block. Some hybrids have layers with only one of the two."""

    mixer: Mixer | None
    feed_forward: Mlp | MoeBlock | None
    # Weights outside both blocks, chiefly the norms.
    vectors: int = 0
    # Matrices outside both blocks, which mix several residual streams.
    streams: tuple[Matrix, ...] = ()
    # The roles that the checkpoint does not store in its main format. None is 16 bits.
    formats: tuple[tuple[Role, Format | None], ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dense_parameters(), self.weights_used, len(self.formats)))

    @property
    def moe(self) -> MoeBlock | None:
        return self.feed_forward if isinstance(self.feed_forward, MoeBlock) else None

    @property
    def blocks(self) -> tuple[Mixer | Mlp | MoeBlock, ...]:
        return tuple(block for block in (self.mixer, self.feed_forward) if block)

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        """Every matrix but the routed experts', on one of ``tp`` GPUs."""
        return tuple(matrix for block in self.blocks for matrix in block.matrices(tp)) + self.streams

    def dense_parameters(self, tp: int = 1) -> int:
        """Every parameter but the routed experts', on one of ``tp`` GPUs."""
        vectors = self.vectors + sum(block.vectors for block in self.blocks)
        return vectors + sum(matrix.parameters for matrix in self.matrices(tp))

    @cached_property
    def weights_used(self) -> int:
        """The matrices' elements that one token is multiplied by."""
        routed = self.moe.top_k * self.expert_parameters() if self.moe else 0
        return routed + sum(matrix.k * matrix.n for matrix in self.matrices())

    def expert_parameters(self, expert_tp: int = 1) -> int:
        """The parameters of one routed expert."""
        return sum(matrix.parameters for matrix in self.moe.expert_matrices(expert_tp)) if self.moe else 0


@dataclass(frozen=True)
class LayerGroup:
    layer: Layer
    count: int


@dataclass(frozen=True)
class Stage:
    """The layers on one pipeline stage. The first has the embeddings, and the last the head."""

    groups: tuple[LayerGroup, ...]
    first: bool
    last: bool

    @property
    def layers(self) -> int:
        return sum(group.count for group in self.groups)


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    """How a checkpoint stores its matrices. A layer's ``formats`` are the exceptions."""

    method: str
    main: Format
    head: Format | None = None


@dataclass(frozen=True)
class EncoderPass:
    """One image through a vision encoder."""

    model: "Architecture"
    patches: int
    # How many patches attend to each other, with the share of the layers in which so many do.
    spans: tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class ImageLoad:
    """The images in each message, which has ``message_tokens`` with theirs."""

    count: int
    tokens_each: int
    encoder: EncoderPass
    host_ms: float
    message_tokens: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shapes of a language model. Its ``name`` is no part of its identity."""

    name: str = field(default="", compare=False)
    # What an engine is given to load it: the full id on the Hub, or a folder.
    served_as: str | None = field(default=None, compare=False)
    # Loading it runs the checkpoint's own code.
    remote_code: bool = field(default=False, compare=False)
    # Its checkpoint has layers for multi-token prediction.
    drafts_itself: bool = field(default=False, compare=False)
    # What every answer about the model carries.
    warnings: tuple[Notice, ...] = field(default=(), compare=False)
    model_type: str
    # False for a classifier, a reward model or an embedding model.
    generates: bool = True
    hidden: int
    vocab: int
    groups: tuple[LayerGroup, ...]
    # For each layer in turn, the index of its group.
    order: bytes
    tied_embeddings: bool
    # What the head makes for a token: the vocabulary's logits, a classifier's labels, or nothing.
    outputs: int
    # Learned positions, the last norm, and whatever else lies outside the layers.
    other_parameters: int = 0
    # Vision and audio encoders with their projectors. They take memory, and text passes them by.
    tower_parameters: int = 0
    # The tokens of the largest image or video, where one step must take it whole.
    whole_item_tokens: int = 0
    # Set for a query with images, so that every deployment of its model pays for them.
    images: ImageLoad | None = None
    max_positions: int | None = None
    plain_dtype: str = "bf16"
    quantisation: Quantisation | None = None
    # The format of the KV cache, where the checkpoint sets one.
    kv_dtype: str | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Only numbers, whose hashes are the same in every process.
        return hash((self.hidden, self.vocab, len(self.order), self.parameters))

    @property
    def layers(self) -> int:
        return len(self.order)

    @property
    def dtype(self) -> str:
        """The format that holds most of the checkpoint's large matrices."""
        return self.quantisation.main.dtype if self.quantisation else self.plain_dtype

    @property
    def experts(self) -> int:
        """Routed experts in a layer, or 0 for a dense model."""
        return max((group.layer.moe.experts for group in self.groups if group.layer.moe), default=0)

    @cached_property
    def parameters(self) -> int:
        experts = sum(
            group.count * moe.experts * group.layer.expert_parameters()
            for group in self.groups
            if (moe := group.layer.moe)
        )
        return self._dense_parameters() + experts + self.tower_parameters

    @cached_property
    def active_parameters(self) -> int:
        """The parameters that a text token uses: all but the experts it is not routed to, and the towers."""
        return self._dense_parameters() + sum(
            group.count * moe.top_k * group.layer.expert_parameters()
            for group in self.groups
            if (moe := group.layer.moe)
        )

    def _dense_parameters(self) -> int:
        embeddings = (self.vocab + (0 if self.tied_embeddings else self.outputs)) * self.hidden
        layers = sum(group.count * group.layer.dense_parameters() for group in self.groups)
        return embeddings + layers + self.other_parameters

    def head(self, tp: int = 1) -> Matrix:
        """The matrix that makes logits or scores."""
        return Matrix("head", self.hidden, share(self.outputs, tp), "column")

    def activation_dtype(self, dtype: str) -> str:
        """The format of activations and of unquantised weights, when the weights are ``dtype``."""
        if dtype in PLAIN_DTYPES:
            return dtype
        return "fp16" if self.plain_dtype == "fp16" else "bf16"

    def matrix_format(self, layer: Layer | None, role: Role, dtype: str) -> Format:
        """The format of one matrix, when the model's weights are said to be ``dtype``.

        The checkpoint's own dtype means the checkpoint as it is. Another quantises the same matrices.
        """
        plain, own = usual_format(self.activation_dtype(dtype)), self.quantisation
        if role in NEVER_QUANTISED or dtype in PLAIN_DTYPES:
            return plain
        if not own:
            return plain if role == "head" else usual_format(dtype)
        stored = dict(layer.formats).get(role, own.main) if layer else own.head
        if stored is None:
            return plain
        if stored.dtype in PLAIN_DTYPES:
            return plain._replace(weight_bytes=stored.weight_bytes)
        return stored if dtype == own.main.dtype else usual_format(dtype)

    def matrix_dtype(self, layer: Layer | None, role: Role, dtype: str) -> str:
        """The dtype that one matrix is costed as."""
        return self.matrix_format(layer, role, dtype).kernel

    def scale_block(self, layer: Layer | None, role: Role, dtype: str) -> tuple[int, int]:
        """The (n, k) of the weights that share a scale in one matrix. 1 where any split keeps them whole."""
        return self.matrix_format(layer, role, dtype).block

    def stages(self, pp: int = 1) -> tuple[Stage, ...]:
        """The layers dealt to ``pp`` stages. As in vLLM, spare layers go to those before the last."""
        return _stages(self, pp)

    def split(self, sizes: Sequence[int]) -> tuple[Stage, ...]:
        """Stages of these numbers of layers, in order."""
        stages, start = [], 0
        for index, size in enumerate(sizes):
            counts = (self.order.count(number, start, start + size) for number in range(len(self.groups)))
            groups = tuple(
                LayerGroup(group.layer, n) for group, n in zip(self.groups, counts, strict=True) if n
            )
            stages.append(Stage(groups, first=index == 0, last=index == len(sizes) - 1))
            start += size
        return tuple(stages)


@lru_cache(maxsize=1024)
def _stages(model: Architecture, pp: int) -> tuple[Stage, ...]:
    even, spare = divmod(model.layers, pp)
    return model.split([even + (pp - 1 - spare <= index < pp - 1) for index in range(pp)])
