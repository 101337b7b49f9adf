"""The blocks that mix tokens, and what each keeps of a request. Sizes are for one of ``tp`` GPUs."""

from abc import abstractmethod
from dataclasses import dataclass

from gpucast_data.llm.parts import LayerBlock, Matrix, share

_CONV_STATE_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class Mixer(LayerBlock):
    """Any of the blocks below."""

    def token_bytes(self, kv_bytes: int, tp: int = 1) -> int:
        """Cache for one token, with ``kv_bytes`` for each number."""
        return 0

    def cached_tokens(self, tokens: int) -> int:
        """How many of a request's tokens stay in the cache."""
        return tokens

    def state_bytes(self, tp: int = 1) -> int:
        """What a request holds however long it is."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Scores the cached tokens with small heads, so that attention reads only the best ``top_k`` tokens."""

    heads: int
    head_dim: int
    top_k: int
    key_bytes: int
    # Tokens that share one key.
    pooled: int = 1
    # The layer reuses an earlier layer's choice, so it has no indexer weights or keys of its own.
    borrowed: bool = False


@dataclass(frozen=True, kw_only=True)
class Heads(Mixer):
    """Any kind of softmax attention."""

    heads: int
    value_dim: int
    indexer: Indexer | None = None
    # The numbers for each head in a gate on the output that has a matrix of its own.
    gate_dim: int = 0

    def local_heads(self, tp: int) -> int:
        return share(self.heads, tp)

    def _gate_and_indexer(self, query_input: int, tp: int) -> tuple[Matrix, ...]:
        found = []
        if self.gate_dim:
            found.append(
                Matrix("attention_gate", self.hidden, self.local_heads(tp) * self.gate_dim, "column")
            )
        if (index := self.indexer) and not index.borrowed:
            # Latent attention's indexer also learns how much each of its heads counts.
            keys = index.head_dim + index.heads * (not isinstance(self, SelfAttention))
            found.append(Matrix("indexer", query_input, index.heads * index.head_dim, "none"))
            found.append(Matrix("indexer", self.hidden, keys, "none"))
        return tuple(found)

    def _index_bytes(self) -> int:
        index = self.indexer
        return share(index.key_bytes, index.pooled) if index and not index.borrowed else 0


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Heads):
    """Multi-head or grouped-query attention: full, over a sliding ``window``, or ``chunked`` by it."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    chunked: bool = False
    # An encoder's tokens see each other both ways, and nothing is cached.
    causal: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    # The queries' matrix also makes a gate on the output.
    output_gate: bool = False
    # One projection makes both keys and values, which are still cached apart.
    values_from_keys: bool = False
    # The layer reads an earlier layer's cache, and has no keys or values of its own.
    borrows_cache: bool = False

    def local_kv_heads(self, tp: int) -> int:
        """At least one: with fewer KV heads than GPUs, they are replicated."""
        return share(self.kv_heads, tp)

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        heads, kv_heads = self.local_heads(tp), 0 if self.borrows_cache else self.local_kv_heads(tp)
        values = 0 if self.values_from_keys else kv_heads * self.value_dim
        parts = ((1 + self.output_gate) * heads * self.head_dim, kv_heads * self.head_dim, values)
        return (
            Matrix("qkv", self.hidden, sum(parts), "column", self.qkv_bias, parts),
            Matrix("attention_out", heads * self.value_dim, self.hidden, "row", self.out_bias),
            *self._gate_and_indexer(self.hidden, tp),
        )

    def token_bytes(self, kv_bytes: int, tp: int = 1) -> int:
        if self.borrows_cache or not self.causal:
            return 0
        return self.local_kv_heads(tp) * (self.head_dim + self.value_dim) * kv_bytes + self._index_bytes()

    def cached_tokens(self, tokens: int) -> int:
        return min(tokens, self.window or tokens)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Heads):
    """Multi-head latent attention (MLA). Every tensor-parallel GPU caches the whole latent."""

    q_lora_rank: int | None
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        heads = self.local_heads(tp)
        query_input = self.q_lora_rank or self.hidden
        latents = (self.q_lora_rank or 0, self.kv_lora_rank + self.rope_dim)
        return (
            Matrix("latent_down", self.hidden, sum(latents), "none", parts=latents),
            Matrix("qkv", query_input, heads * (self.nope_dim + self.rope_dim), "column"),
            Matrix("latent_up", self.kv_lora_rank, heads * (self.nope_dim + self.value_dim), "column"),
            Matrix("attention_out", heads * self.value_dim, self.hidden, "row"),
            *self._gate_and_indexer(query_input, tp),
        )

    def token_bytes(self, kv_bytes: int, tp: int = 1) -> int:
        return (self.kv_lora_rank + self.rope_dim) * kv_bytes + self._index_bytes()


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Heads):
    """DeepSeek-V4's: all heads read one vector as both key and value.

    There is one for each token in a short ``window``, and one for every ``ratio`` tokens before it.
    """

    q_lora_rank: int
    rope_dim: int
    out_groups: int
    out_rank: int
    window: int
    ratio: int

    @property
    def compressor_width(self) -> int:
        """Under an indexer the compressed spans overlap, so that each token is in two."""
        if self.indexer:
            return 2 * (self.value_dim + self.indexer.head_dim)
        return self.value_dim if self.ratio else 0

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        latents, out = (self.q_lora_rank, self.value_dim), share(self.out_groups, tp) * self.out_rank
        found = [
            Matrix("latent_down", self.hidden, sum(latents), "none", parts=latents),
            Matrix("qkv", self.q_lora_rank, self.local_heads(tp) * self.value_dim, "column"),
            Matrix("latent_up", share(self.heads * self.value_dim, self.out_groups), out, "column"),
            Matrix("attention_out", out, self.hidden, "row"),
        ]
        if index := self.indexer:
            found.append(Matrix("indexer", self.q_lora_rank, index.heads * index.head_dim, "none"))
        if self.ratio:
            width = 2 * self.compressor_width + (index.heads if index else 0)
            found.append(Matrix("compressor", self.hidden, width, "none"))
        return tuple(found)

    def token_bytes(self, kv_bytes: int, tp: int = 1) -> int:
        return share(self._entry_bytes(kv_bytes), self.ratio) + self._index_bytes() if self.ratio else 0

    def state_bytes(self, tp: int = 1) -> int:
        """The window, and in 32 bits the values and scores of the tokens that wait to be compressed."""
        waiting = self.ratio * (2 if self.indexer else 1)
        return self.window * self._entry_bytes(1) + waiting * 2 * self.compressor_width * 4

    def _entry_bytes(self, kv_bytes: int) -> int:
        # In FP8 the rotary part stays in 16 bits, and there are 8 bytes of scales.
        return self.value_dim * kv_bytes + (self.rope_dim + 8) * (kv_bytes == 1)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Mixer):
    """A mixer with a short convolution and a state of fixed size, in place of a cache."""

    conv_kernel: int
    stated_state_bytes: int | None = None
    """Of each number in the state, where the config or the engine names a format."""

    @property
    def state_element_bytes(self) -> int:
        return self.stated_state_bytes or 2

    @abstractmethod
    def conv_channels(self, tp: int = 1) -> int: ...

    @abstractmethod
    def state_elements(self, tp: int = 1) -> int:
        """The numbers that each new token reads and rewrites."""

    def state_bytes(self, tp: int = 1) -> int:
        conv = self.conv_channels(tp) * (self.conv_kernel - 1) * _CONV_STATE_BYTES
        return conv + self.state_elements(tp) * self.state_element_bytes


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Recurrent):
    """Gated DeltaNet, as in Qwen3-Next and Qwen3.5, and its kin."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Numbers for each head that set how fast it forgets and learns.
    head_gates: int = 2
    # Kimi's gates have a number for each channel, and are made through this narrow width.
    gate_rank: int = 0
    narrow_output_gate: bool = False

    def conv_channels(self, tp: int = 1) -> int:
        return 2 * share(self.key_heads, tp) * self.key_dim + share(self.value_heads, tp) * self.value_dim

    def state_elements(self, tp: int = 1) -> int:
        return share(self.value_heads, tp) * self.key_dim * self.value_dim

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        heads, narrow = share(self.value_heads, tp), bool(self.gate_rank) + self.narrow_output_gate
        values = heads * self.value_dim
        parts = (self.conv_channels(tp), 0 if self.narrow_output_gate else values)
        found = [Matrix("recurrent_in", self.hidden, sum(parts), "column", parts=parts)]
        if gates := self.head_gates * heads + narrow * self.gate_rank:
            found.append(Matrix("recurrent_gates", self.hidden, gates, "column"))
        found += [Matrix("recurrent_gates", self.gate_rank, values, "column")] * narrow
        return (*found, Matrix("recurrent_out", values, self.hidden, "row"))


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    """A state-space block: Mamba-2 with ``heads`` and ``groups``, or the first Mamba with a ``step_rank``."""

    inner: int
    state: int
    heads: int = 0
    groups: int = 0
    step_rank: int = 0

    def conv_channels(self, tp: int = 1) -> int:
        return share(self.inner, tp) + 2 * share(self.groups, tp) * self.state

    def state_elements(self, tp: int = 1) -> int:
        return share(self.inner, tp) * self.state

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        inner = share(self.inner, tp)
        width = inner + self.conv_channels(tp) + share(self.heads, tp)
        found: tuple[Matrix, ...] = (Matrix("recurrent_in", self.hidden, width, "column"),)
        if self.step_rank:
            found += (
                Matrix("recurrent_gates", inner, self.step_rank + 2 * self.state, "row"),
                Matrix("recurrent_gates", self.step_rank, inner, "column", bias=True),
            )
        return (*found, Matrix("recurrent_out", inner, self.hidden, "row"))


@dataclass(frozen=True, kw_only=True)
class ShortConv(Recurrent):
    """A gated convolution over the last few tokens, as in LFM2."""

    def conv_channels(self, tp: int = 1) -> int:
        return share(self.hidden, tp)

    def state_elements(self, tp: int = 1) -> int:
        return 0

    def matrices(self, tp: int = 1) -> tuple[Matrix, ...]:
        width = self.conv_channels(tp)
        return (
            Matrix("recurrent_in", self.hidden, 3 * width, "column"),
            Matrix("recurrent_out", width, self.hidden, "row"),
        )
