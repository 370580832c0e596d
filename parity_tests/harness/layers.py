"""The Flax layers beside torch_ref's padded attention, behind one interface."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import torch
from flax import nnx
from torch import Tensor

import jax_kv
from parity_tests.harness.devices import Random, jax_dtype, to_jax, to_torch
from parity_tests.harness.judge import Judge, Results, exactly
from parity_tests.harness.script import BATCH, Script, as_read, first_slots
from parity_tests.harness.weights import flax_parameters, randomised, small_config
from tests.internals import CpuBackend
from torch_ref import Config, PaddedAttention, Provider
from torch_ref.providers.maths import Maths


@dataclass(frozen=True)
class LayerCase:
    """`ring` is a ring's capacity."""

    flavour: Literal["nnx", "linen"] = "nnx"
    kv_heads: int = 2
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    rotary_fraction: float = 1.0
    use_bias: bool = True
    window: int | None = None
    ring: int | None = None
    page_size: int | None = None
    steps: int = 64
    short_chunk: bool = True

    @property
    def config(self) -> Config:
        return small_config(
            "starcoder2" if self.use_bias else "llama",
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rotary_fraction=self.rotary_fraction,
            window=self.window,
        )


class TorchLayer:
    """torch_ref's layer with a cache, to which each call appends."""

    def __init__(self, case: LayerCase, capacity: int, provider: Provider, dtype: torch.dtype) -> None:
        self.layer = randomised(PaddedAttention(case.config, provider), case.dtype, dtype)
        self.cache = self.layer.init_cache(BATCH, capacity)
        self.read_capacity = case.ring or capacity

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.layer(x.to(self.cache.keys.dtype), mask, self.cache)

    def contents(self) -> Results:
        cache = self.cache
        real = first_slots(cache.lengths, cache.keys.shape[1])
        keys, values = (as_read(x, real, self.read_capacity) for x in (cache.keys, cache.values))
        return {"keys": keys, "values": values, "lengths": cache.lengths}


class FlaxLayer:
    """jax_kv's layer with the weights and the interface of `TorchLayer`."""

    def __init__(self, case: LayerCase, capacity: int, implementation: str | CpuBackend) -> None:
        config, dtype = case.config, jax_dtype(case.dtype)
        self.weights: Any = flax_parameters(randomised(PaddedAttention(config, Maths()), case.dtype))
        options = {
            "in_features": config.hidden_size,
            "num_heads": config.num_heads,
            "num_kv_heads": config.num_kv_heads,
            "head_dim": config.head_dim,
            "rope": jax_kv.RoPE(theta=config.rope_theta, rotary_dim=config.rotary_dim),
            "window": config.window,
            "use_bias": case.use_bias,
            "dtype": dtype,
            "param_dtype": dtype,
            "implementation": implementation,
        }
        if case.flavour == "nnx":
            layer = nnx.eval_shape(lambda: jax_kv.nnx.CachedAttention(**options, rngs=nnx.Rngs(0)))
            graph = nnx.graphdef(layer)

            def apply(weights: Any, x: jax.Array, cache: jax_kv.KVCache, mask: jax.Array) -> tuple:
                return nnx.merge(graph, weights)(x, cache, mask=mask)
        else:
            layer = jax_kv.linen.CachedAttention(**options)

            def apply(weights: Any, x: jax.Array, cache: jax_kv.KVCache, mask: jax.Array) -> tuple:
                return layer.apply({"params": weights}, x, cache, mask=mask)

        self.apply, self.step = apply, jax.jit(apply, donate_argnums=2)
        kind = {"ring": case.ring is not None, "page_size": case.page_size}
        self.cache = layer.init_cache(BATCH, case.ring or capacity, **kind)

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        y, self.cache = self.step(self.weights, to_jax(x), self.cache, to_jax(mask))
        return to_torch(y)

    def contents(self) -> Results:
        arrays = (*jax.jit(jax_kv.KVCache.read)(self.cache), self.cache.lengths)
        return dict(zip(("keys", "values", "lengths"), map(to_torch, arrays), strict=True))


def check_layer(judge: Judge, case: LayerCase, implementation: str | CpuBackend) -> None:
    script = Script.ragged(case.steps, short_chunk=case.short_chunk)
    x = Random(3).normal(*script.mask.shape, case.config.hidden_size, dtype=case.dtype)

    def run(side: type[TorchLayer | FlaxLayer], *arguments: Any) -> Results:
        layer = side(case, script.longest, *arguments)
        return script.play(layer, x) | layer.contents()

    ours, theirs = functools.partial(run, FlaxLayer, implementation), functools.partial(run, TorchLayer)
    judge.compare("Flax layers", implementation, case.dtype, ours, theirs, rules={"lengths": exactly})
