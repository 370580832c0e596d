"""`torch_ref.PaddedAttention`, the design of nanotron's attention, ported to JAX line by line.

It uses flash-attn's functions and arrays of its own, with no `KVCache`. The one departure is the choice
between prefill and decode, which follows from shapes here, because under `jit` it cannot follow from values.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

import jax_kv
from jax_kv import bert_padding
from parity_tests.harness.devices import Random, to_jax, to_torch
from parity_tests.harness.judge import Judge, Results, exactly
from parity_tests.harness.layers import LayerCase, TorchLayer
from parity_tests.harness.script import BATCH, Script, as_read, first_slots
from parity_tests.harness.weights import randomised
from tests.internals import CpuBackend
from torch_ref import Config, PaddedAttention, Provider
from torch_ref.providers.maths import Maths

Weights = dict[str, Array]  # PyTorch's names and shapes


class CompactCache(NamedTuple):
    keys: Array
    values: Array
    lengths: Array

    def store(self, k: Array, v: Array, mask: Array, positions: Array) -> "CompactCache":
        at = jnp.arange(len(mask))[:, None], jnp.where(mask, positions, self.keys.shape[1])
        keys, values = self.keys.at[at].set(k, mode="drop"), self.values.at[at].set(v, mode="drop")
        return self._replace(keys=keys, values=values)


class PortedAttention:
    def __init__(self, config: Config, capacity: int, implementation: str | CpuBackend) -> None:
        self.config, self.capacity = config, capacity
        self.rope = jax_kv.RoPE(theta=config.rope_theta, rotary_dim=config.rotary_dim)
        window_size = (-1, -1) if config.window is None else (config.window - 1, 0)
        self.options: Any = {"causal": True, "window_size": window_size, "implementation": implementation}

    def train(self, weights: Weights, x: Array, mask: Array) -> Array:
        q, k, v = self._project(weights, x, (mask.cumsum(1) - 1).clip(0))
        return self._out(weights, self._prefill(q, k, v, mask))

    def infer(
        self, weights: Weights, x: Array, mask: Array, cache: CompactCache | None
    ) -> tuple[Array, CompactCache]:
        """The first call is given no cache, and creates it."""
        positions = (mask.cumsum(1) - 1).clip(0) + (0 if cache is None else cache.lengths[:, None])
        lengths = mask.sum(1) + (0 if cache is None else cache.lengths)
        q, k, v = self._project(weights, x, positions)
        if cache is None:
            heads = self._prefill(q, k, v, mask)
            zeros = jnp.zeros((len(x), self.capacity, *k.shape[2:]), k.dtype)
            cache = CompactCache(zeros, zeros, lengths).store(k, v, mask, positions)
        elif x.shape[1] == 1:
            heads, cache = self._decode(q, cache, k=k, v=v, cache_seqlens=cache.lengths)
        else:
            heads, cache = self._decode(q, cache.store(k, v, mask, positions), cache_seqlens=lengths)
        heads = jnp.where(mask[:, :, None, None], heads, 0)
        return self._out(weights, heads), cache._replace(lengths=lengths)

    def _prefill(self, q: Array, k: Array, v: Array, mask: Array) -> Array:
        q_unpad, indices, cu_seqlens, longest, _ = bert_padding.unpad_input(q, mask)
        k_unpad, *_ = bert_padding.unpad_input(k, mask)
        v_unpad, *_ = bert_padding.unpad_input(v, mask)
        out_unpad = jax_kv.flash_attn_varlen_func(
            q_unpad, k_unpad, v_unpad, cu_seqlens, cu_seqlens, longest, longest, **self.options
        )
        return bert_padding.pad_input(out_unpad, indices, *mask.shape)

    def _decode(self, q: Array, cache: CompactCache, **arguments: Any) -> tuple[Array, CompactCache]:
        heads, keys, values = jax_kv.flash_attn_with_kvcache(
            q, cache.keys, cache.values, **arguments, **self.options
        )
        return heads, cache._replace(keys=keys, values=values)

    def _project(self, weights: Weights, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        shape = (*x.shape[:2], -1, self.config.head_dim)
        q, k, v = (_linear(weights, name, x).reshape(shape) for name in ("query", "key", "value"))
        return self.rope(q, positions), self.rope(k, positions), v

    def _out(self, weights: Weights, heads: Array) -> Array:
        return _linear(weights, "out", heads.reshape(*heads.shape[:2], -1))


def _linear(weights: Weights, name: str, x: Array) -> Array:
    products = jnp.matmul(x, weights[f"{name}.weight"].T, preferred_element_type=jnp.float32)
    return (products + weights[f"{name}.bias"]).astype(x.dtype)


def _run_port(
    case: LayerCase, script: Script, x: Tensor, d_y: Tensor, implementation: str | CpuBackend
) -> Results:
    original = randomised(PaddedAttention(case.config, Maths()), case.dtype)
    weights = {name: to_jax(weight) for name, weight in original.named_parameters()}
    port = PortedAttention(case.config, script.longest, implementation)
    infer, cache = jax.jit(port.infer, donate_argnums=3), None

    def call(x: Tensor, mask: Tensor) -> Tensor:
        nonlocal cache
        y, cache = infer(weights, to_jax(x), to_jax(mask), cache)
        return to_torch(y)

    @jax.jit
    def train(weights: Weights, x: Array, mask: Array, d_y: Array) -> dict[str, Array]:
        y, backward = jax.vjp(lambda weights, x: port.train(weights, x, mask), weights, x)
        d_weights, d_x = backward(d_y)
        return {"training": y, "d x": d_x} | {f"d {name}": each for name, each in d_weights.items()}

    results = script.play(call, x, with_padding=True)
    keys, values, lengths = map(to_torch, cache)
    keys, values = (
        as_read(each, first_slots(lengths, port.capacity), port.capacity) for each in (keys, values)
    )
    trained = train(weights, *map(to_jax, (x[:, : d_y.shape[1]], script.masks[0], d_y)))
    return results | {"keys": keys, "values": values, "lengths": lengths} | jax.tree.map(to_torch, trained)


def _run_original(
    case: LayerCase, script: Script, x: Tensor, d_y: Tensor, provider: Provider, dtype: torch.dtype
) -> Results:
    original = TorchLayer(case, script.longest, provider, dtype)
    results = script.play(original, x, with_padding=True) | original.contents()
    prompt = x[:, : d_y.shape[1]].to(dtype, copy=True).requires_grad_()
    inputs = {"x": prompt} | dict(original.layer.requires_grad_().named_parameters())
    with torch.enable_grad():
        y = original.layer(prompt, script.masks[0])
    gradients = torch.autograd.grad(y, list(inputs.values()), d_y.to(dtype))
    return results | {"training": y.detach()} | {f"d {n}": g for n, g in zip(inputs, gradients, strict=True)}


def check_port(judge: Judge, case: LayerCase, implementation: str | CpuBackend) -> None:
    """Inference with its padding and its cache, then the prompts as a training step with every gradient."""
    script, rng = Script.ragged(case.steps, short_chunk=case.short_chunk), Random(3)
    x, d_y = (
        rng.normal(BATCH, mask.shape[1], case.config.hidden_size, dtype=case.dtype)
        for mask in (script.mask, script.masks[0])
    )
    ours = functools.partial(_run_port, case, script, x, d_y, implementation)
    theirs = functools.partial(_run_original, case, script, x, d_y)
    judge.compare(
        "nanotron's design, ported", implementation, case.dtype, ours, theirs, rules={"lengths": exactly}
    )
