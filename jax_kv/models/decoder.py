"""The one decoder behind every model family."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, cast, final

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.attention.attend import CacheOrNone
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.cache.cache import raise_if_refused
from jax_kv.cache.stepping import seek
from jax_kv.layer import check_cache
from jax_kv.models import arguments, forward
from jax_kv.models.config import Config
from jax_kv.models.generation_config import GenerationConfig, SamplingDefaults
from jax_kv.models.modules import Modules, window_of
from jax_kv.models.placement import Placement
from jax_kv.rope import LongRoPEScaling

_Output = TypeVar("_Output")


class CallOptions(TypedDict, total=False):
    """The options of a `Decoder`'s call."""

    mask: ArrayLike | None
    input_pos: ArrayLike | None
    last_only: bool
    causal: bool
    chunk_mask: ArrayLike | None
    segment_ids: ArrayLike | None
    cu_seqlens: checks.Values | None
    batch_invariant: bool


class _Callback(NamedTuple):
    """A function that `Decoder.__call__` runs when it is passed in place of tokens. See `_within_call`."""

    run: Callable[[], None]


@final
class Decoder(nnx.Module):
    """A causal language model, as `load_model` returns it. Pass it to `jax.jit` as an argument.

    To add to it, hold it in a module of your own: it is not made to be subclassed.

    Attributes:
        embedding: An `nnx.Embed`.
        layers: Each has `attention`, a `CachedAttention`; `mlp`; and their norms.
        final_norm: The norm before the head.
        head: The projection to logits, or None if the embedding is the head.
        vocab_size: The number of token ids.
        max_length: The longest context.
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
        return self._setup.config.max_length

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation, and by default of the caches."""
        return self._table.dtype

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        """The checkpoint's sampling settings, which apply only if passed as arguments of `generate`."""
        return cast(SamplingDefaults, dict(self._sampling))

    def max_length_in(self, cache: KVCache) -> int | None:
        """`max_length`, or None for a ring that holds every layer's window, which is exact at any length."""
        check_cache(cache, None)
        windows = [window_of(block, None) for block in self.layers]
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
        arguments.check_capacity(config, capacity)
        if create_options.get("num_layers", layers) != layers:
            raise ValueError(f"num_layers is the model's own ({layers}): leave it out")
        heads = placement.cached_heads(config.attention.num_kv_heads)
        sharding = placement.sharding(placement.rows(batch_size), None, heads, None)
        options: CacheOptions = {"num_layers": layers, "sharding": sharding, **create_options}
        return config.attention.init_cache(batch_size, capacity, self.dtype, options)

    def __call__(
        self,
        tokens: checks.Values,
        cache: CacheOrNone,
        *,
        mask: ArrayLike | None = None,
        input_pos: ArrayLike | None = None,
        last_only: bool = False,
        causal: bool = True,
        chunk_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: checks.Values | None = None,
        batch_invariant: bool = False,
    ) -> tuple[jax.Array, CacheOrNone]:
        """The logits after each of `tokens`, and the cache with those tokens added.

        Args:
            tokens: Token ids `[B, T]`, or floats `[B, T, features]` such as `embed` gives. A real id outside
                the vocabulary is an error, or NaN under `jit`.
            cache: From `init_cache`, or None for a pass over `tokens` alone, which is differentiable.
            mask: `[B, T]`, true at real tokens. Padding may stand anywhere and hold any id.
            input_pos: The real tokens' consecutive positions, `[T]` or `[B, T]`. A row that is past the
                first of them is rewound. Default: each row goes on from its length.
            last_only: Computes the logits after each row's last real token only.
            causal: As in `attend`, like `chunk_mask`, `segment_ids`, `cu_seqlens` and `batch_invariant`.

        Returns:
            float32 `[B, T, vocab]`, or `[B, 1, vocab]` with `last_only`; and the cache.
        """
        if isinstance(tokens, _Callback):
            tokens.run()
            return cast(Any, (None, None))
        return self._forward(
            forward.logits,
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

    def embed(self, tokens: checks.Values) -> jax.Array:
        """What the first layer takes, `[B, T, features]`, for token ids `[B, T]`."""
        ids = arguments.checked_inputs(self._table, tokens, None).tokens
        checks.array("tokens", ids, "int", ("B", "T"))
        return self._within_call(lambda: forward.run(forward.embed, self._modules, self._setup, ids))

    def hidden(
        self, tokens: checks.Values, cache: CacheOrNone, **options: Unpack[CallOptions]
    ) -> tuple[jax.Array, CacheOrNone]:
        """The first half of a call: the states after the final norm, `[B, T, features]`, and the cache."""
        if unknown := sorted(options.keys() - CallOptions.__optional_keys__):
            raise TypeError(f"Decoder.hidden() got an unexpected keyword argument {unknown[0]!r}")
        return self._within_call(lambda: self._forward(forward.hidden, tokens, cache, **options))

    def unembed(self, hidden: ArrayLike) -> jax.Array:
        """The second half: float32 logits, from states `[B, T, features]` or `[N, features]`."""
        states = arguments.checked_states(self._table, hidden)
        return self._within_call(lambda: forward.run(forward.unembed, self._modules, self._setup, states))

    @property
    def _table(self) -> jax.Array:
        return self.embedding.embedding.get_value()

    @property
    def _modules(self) -> Modules:
        return Modules(self.embedding, self.layers, self.final_norm, self.head)

    def _within_call(self, work: Callable[[], _Output]) -> _Output:
        """Runs `work` from inside `__call__`, so that qwix's adapters and quantisation apply to it.

        qwix wraps a model's `__call__`, and intercepts matrix products only while that wrapper runs. Run
        directly, `embed`, `hidden` and `unembed` would silently compute with the base weights alone.
        """
        results: list[_Output] = []
        self(cast(Any, _Callback(lambda: results.append(work()))), None)
        return results[0]

    def _forward(
        self,
        stage: Callable[..., tuple[jax.Array, Any]],
        tokens: checks.Values,
        cache: KVCache | None,
        *,
        input_pos: ArrayLike | None = None,
        last_only: bool = False,
        causal: bool = True,
        batch_invariant: bool = False,
        **form: Any,
    ) -> tuple[jax.Array, Any]:
        """Checks a call's arguments, and runs `stage`, which is `forward.logits` or `forward.hidden`."""
        checks.flags(causal=causal, batch_invariant=batch_invariant)
        setup = dataclasses.replace(
            self._setup, causal=causal, batch_invariant=batch_invariant, last_only=bool(last_only)
        )
        inputs = arguments.checked_inputs(self._table, tokens, cache, **form)
        arguments.check_fit(
            setup.config, len(self.layers), inputs.chunk, cache, input_pos=input_pos is not None
        )
        if cache is not None and input_pos is not None:
            cache = seek(cache, input_pos, inputs.chunk, forward.widest_window(self._modules, cache))
        out, after = forward.run(stage, self._modules, setup, inputs, cache)
        if cache is not None:
            raise_if_refused(cache, after, inputs.chunk)
        return out, after
