"""`Decoder`, the one model behind every family: its public methods, and the checks of their arguments."""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack, cast, final

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jax_kv import checks
from jax_kv.attention.attend import CacheOrNone
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.refusals import raise_if_refused
from jax_kv.cache.stepping import seek
from jax_kv.layer import check_cache_type
from jax_kv.models import forward
from jax_kv.models.config import Config
from jax_kv.models.generation_config import GenerationConfig, SamplingDefaults
from jax_kv.models.modules import Modules
from jax_kv.models.placement import Placement
from jax_kv.rope import LongRoPEScaling, Positions

TokenIds = Int[ArrayLike, "B T"] | Sequence[Sequence[int]]
Embeddings = Float[ArrayLike, "B T features"]


class CallOptions(TypedDict, total=False):
    """The options of a `Decoder`'s call."""

    mask: Shaped[ArrayLike, "B T"] | None
    input_pos: Positions | None
    last_only: bool
    causal: bool
    chunk_mask: Bool[ArrayLike, "B T T"] | None
    segment_ids: Int[ArrayLike, "B T"] | None
    cu_seqlens: Int[ArrayLike, " B+1"] | Sequence[int] | None
    batch_invariant: bool


@final
class Decoder(nnx.Module):
    """A causal language model, as `load_model` returns it. Pass it to `jax.jit` as an argument.

    To add to it, hold it in a module of your own: it is not made to be subclassed. You may replace, wrap or
    drop its modules. A module in the place of a layer's `attention` is called as a `CachedAttention` is, and
    must store the same heads. A ring does not narrow such a module's window.

    Attributes:
        embedding: An `nnx.Embed`.
        layers: Each has `attention`, a `CachedAttention`; `mlp`; and their norms.
        final_norm: The norm before the head.
        head: The projection to logits, or None if the embedding is the head.
        vocab_size: The number of token ids.
        stop_tokens: The ids that end a text.
    """

    def __init__(
        self,
        config: Config,
        modules: Modules,
        placement: Placement,
        generation: GenerationConfig,
    ) -> None:
        self.embedding = modules.embedding
        self.layers = modules.layers
        self.final_norm = modules.final_norm
        self.head = nnx.data(modules.head)
        self.stop_tokens, self._sampling = generation
        self._setup = forward.Setup(config, placement, np.dtype(modules.embedding.param_dtype))

    @property
    def vocab_size(self) -> int:
        return self._table.shape[0]

    @property
    def max_length(self) -> int:
        """The longest context: the checkpoint's `max_position_embeddings`, as RoPE's scaling changes it.

        It is multiplied by the factor of a linear scaling that all layers have, or raised to YaRN's factor
        times its original length. With LongRoPE it is at most `original_max_position_embeddings`.
        """
        return self._setup.config.max_length

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation, and by default of the caches."""
        return self._table.dtype

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        """The checkpoint's sampling settings, which apply only if passed as arguments of `generate`.

        They come from `generation_config.json`, or else `config.json`. Without `do_sample` only the penalty
        counts, and with it the temperature defaults to 1. Nothing else is assumed, not even transformers'
        `top_k` of 50.
        """
        return cast(SamplingDefaults, dict(self._sampling))

    def max_length_in(self, cache: KVCache) -> int | None:
        """`max_length`, or None for a ring that holds every layer's window, which is exact at any length."""
        check_cache_type(cache)
        windows = forward.windows_of(self._modules)
        exact = cache.ring and all(window is not None and window <= cache.capacity for window in windows)
        # Past the context these scalings turn every position anew, cached keys included.
        rescales = any(
            rope and isinstance(rope.scaling, LongRoPEScaling) for rope in self._setup.config.ropes
        )
        return None if exact and not rescales else self.max_length

    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for all layers, in the model's dtype and on its mesh by default.

        The options are `KVCache.create`'s. In a ring, no layer sees more than `capacity` tokens.
        """
        checks.size("batch_size", batch_size)
        checks.size("capacity", capacity)
        config = self._setup.config
        placement = self._setup.placement
        layers = len(self.layers)
        self._check_capacity(capacity)
        if create_options.get("num_layers", layers) != layers:
            raise ValueError(f"num_layers is the model's own ({layers}): leave it out")
        heads = placement.cached_heads(config.attention.num_kv_heads)
        sharding = placement.sharding(placement.rows(batch_size), None, heads, None)
        options: CacheOptions = {"num_layers": layers, "sharding": sharding, **create_options}
        return config.attention.init_cache(batch_size, capacity, self.dtype, options)

    @forward.accept_routed_calls
    def __call__(
        self,
        tokens: TokenIds | Embeddings,
        cache: CacheOrNone,
        *,
        mask: Shaped[ArrayLike, "B T"] | None = None,
        input_pos: Positions | None = None,
        last_only: bool = False,
        causal: bool = True,
        chunk_mask: Bool[ArrayLike, "B T T"] | None = None,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        cu_seqlens: Int[ArrayLike, " B+1"] | Sequence[int] | None = None,
        batch_invariant: bool = False,
    ) -> tuple[Float[Array, "B T vocab"], CacheOrNone]:
        """The logits after each of `tokens`, and the cache with those tokens added.

        Args:
            tokens: Token ids, or floats such as `embed` gives. A real id outside the vocabulary is an error,
                or NaN under `jit`.
            cache: From `init_cache`, or None for a pass over `tokens` alone, which is differentiable.
            mask: True at real tokens. Padding may stand anywhere and hold any id.
            input_pos: The real tokens' consecutive positions. A row that is past the first of them is
                rewound. Default: each row goes on from its length.
            last_only: Computes the logits after each row's last real token only, `[B, 1, vocab]`.
            causal: As in `attend`, like `chunk_mask`, `segment_ids`, `cu_seqlens` and `batch_invariant`.

        Returns:
            The logits in float32, and the cache.

        Raises:
            CacheOverflowError: A row has no room. Under `jit` it gets NaN, and `overflowed` is set instead.
            ValueError: With `input_pos` or no cache, `T` is above `max_length`; with `segment_ids` that limit
                is on each segment. With `input_pos`, `T` is above the capacity of a cache that is no ring.
        """
        return self._run(
            forward.compute_logits,
            tokens,
            cache,
            mask=mask,
            input_pos=input_pos,
            last_only=last_only,
            causal=causal,
            chunk_mask=chunk_mask,
            segment_ids=segment_ids,
            cu_seqlens=cu_seqlens,
            batch_invariant=batch_invariant,
        )

    @forward.route_through_call
    def embed(self, tokens: TokenIds) -> Float[Array, "B T features"]:
        """What the first layer takes."""
        ids = checks.token_rows(tokens, "int", ("B", "T"))
        ids = self._check_ids(ids, Chunk.create(ids.shape, None))
        return forward.run(forward.embed, self._modules, self._setup, ids)

    @forward.route_through_call
    def hidden(
        self, tokens: TokenIds | Embeddings, cache: CacheOrNone, **options: Unpack[CallOptions]
    ) -> tuple[Float[Array, "B T features"], CacheOrNone]:
        """The first half of a call: the states after the final norm, and the cache."""
        if unknown := sorted(options.keys() - CallOptions.__optional_keys__):
            raise TypeError(f"Decoder.hidden() got an unexpected keyword argument {unknown[0]!r}")
        return self._run(forward.compute_hidden, tokens, cache, **options)

    @forward.route_through_call
    def unembed(self, hidden: Float[ArrayLike, "*B T features"]) -> Float[Array, "*B T vocab"]:
        """The second half of a call: float32 logits."""
        _, width = self._table.shape
        states = checks.array("hidden", hidden, "float", ("B", "T", width), ("N", width))
        return forward.run(forward.unembed, self._modules, self._setup, jnp.asarray(states, self.dtype))

    @property
    def _table(self) -> Array:
        return self.embedding.embedding.get_value()

    @property
    def _modules(self) -> Modules:
        return Modules(self.embedding, self.layers, self.final_norm, self.head)

    def _run(
        self,
        stage: Callable[..., tuple[Array, KVCache | None]],
        tokens: TokenIds | Embeddings,
        cache: CacheOrNone,
        *,
        mask: ArrayLike | None = None,
        input_pos: Positions | None = None,
        last_only: bool = False,
        causal: bool = True,
        chunk_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: checks.Values | None = None,
        batch_invariant: bool = False,
    ) -> tuple[Array, CacheOrNone]:
        """Checks a call, once for all layers, and runs `compute_logits` or `compute_hidden`."""
        checks.flags(causal=causal, batch_invariant=batch_invariant)
        check_cache_type(cache)
        _, width = self._table.shape
        x = checks.token_rows(tokens, "int float", ("B", "T"), ("B", "T", width))
        chunk = Chunk.create(
            x.shape,
            None if cache is None else cache.batch_size,
            mask=mask,
            chunk_mask=chunk_mask,
            segment_ids=segment_ids,
            cu_seqlens=cu_seqlens,
        )
        if x.ndim == 2:
            x = self._check_ids(x, chunk)
        else:
            x = jnp.asarray(checks.array("tokens, given as embeddings,", x, "float", x.shape), self.dtype)
        offsets = None if cu_seqlens is None else checks.integers("cu_seqlens", cu_seqlens, ("B + 1",))
        arguments = forward.Arguments(chunk, offsets, causal, batch_invariant, bool(last_only))

        before = self._prepare_cache(cache, chunk, input_pos)
        out, after = forward.run(stage, self._modules, self._setup, x, before, arguments)
        if before is not None and after is not None:
            raise_if_refused(before, after, chunk)
        return out, cast(CacheOrNone, after)

    def _prepare_cache(
        self, cache: KVCache | None, chunk: Chunk, input_pos: Positions | None
    ) -> KVCache | None:
        """The cache, rewound to `input_pos`. Refuses another model's cache, and too many tokens."""
        if cache is None:
            if input_pos is not None:
                raise ValueError("input_pos needs a cache: pass one from init_cache, or leave input_pos out")
            self._check_context(chunk.tokens if chunk.segment_ids is None else _count_longest_segment(chunk))
            return None
        if cache.num_layers != len(self.layers):
            raise ValueError(
                f"the cache has num_layers={cache.num_layers}, but the model has {len(self.layers)} layers: "
                "make it with the model's init_cache"
            )
        self._check_capacity(cache.capacity)
        if input_pos is None:
            return cache
        # In other calls T also counts padding or several rows, so only the cache can bound the real tokens.
        if chunk.packing is None:
            self._check_context(chunk.tokens)
            if chunk.tokens > cache.capacity and not cache.ring:
                raise ValueError(
                    f"got {chunk.tokens} tokens with input_pos, but the cache's capacity is "
                    f"{cache.capacity}: pass fewer, or use a larger cache or a ring"
                )
        return seek(cache, cast(ArrayLike, input_pos), chunk, max(forward.windows_in(self._modules, cache)))

    def _check_ids(self, tokens: ArrayLike, chunk: Chunk) -> Array:
        """The ids in int32. Unless they are traced, the real ones must be in the vocabulary."""
        ids = checks.concrete(checks.array("tokens", tokens, "int", ("B", "T")))
        if ids is not None and not checks.is_traced(chunk):
            checks.in_vocabulary("tokens", ids, self.vocab_size, real=_real_on_host(chunk))
        return checks.integers("tokens", tokens, ("B", "T"))

    def _check_capacity(self, capacity: int) -> None:
        if capacity > self.max_length:
            raise ValueError(
                f"capacity is {capacity}, but the model's context is {self.max_length}: ask for at most that"
            )

    def _check_context(self, count: int) -> None:
        if count > self.max_length:
            raise ValueError(f"got {count} tokens, but the model's context is {self.max_length}: pass fewer")


def _count_longest_segment(chunk: Chunk) -> int:
    """The most real tokens in any segment, or 0 if traced. Tokens past the context then get NaN."""
    if checks.is_traced(chunk):
        return 0
    longest = 0
    for ids, real in zip(checks.on_host(chunk.segment_ids), _real_on_host(chunk), strict=True):
        _, sizes = np.unique(ids[real], return_counts=True)
        longest = max(longest, int(sizes.max(initial=0)))
    return longest


def _real_on_host(chunk: Chunk) -> np.ndarray:
    """As `Chunk.real`, which a caller's `jit` would trace even for concrete arguments."""
    if chunk.packing is not None:
        return np.arange(chunk.tokens)[None] < np.sum(chunk.packing.counts)
    if chunk.mask is None:
        return np.ones((chunk.batch, chunk.tokens), bool)
    return checks.on_host(chunk.mask).astype(bool)
