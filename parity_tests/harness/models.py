"""Whole models: each of torch_ref's designs beside `load_model` on the same weights."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import torch
from torch import Tensor

import jax_kv
from parity_tests.harness.devices import Random, device, jax_dtype, to_jax, to_torch
from parity_tests.harness.judge import Judge, Results
from parity_tests.harness.script import BATCH, Script, as_read, first_slots
from parity_tests.harness.weights import randomised, save_checkpoint, small_config
from tests.internals import CpuBackend
from torch_ref import GPT, Config, Gemma, Provider, Starcoder2
from torch_ref.blocks import Decoder
from torch_ref.providers.maths import Maths

STEPS = 64


@dataclass(frozen=True)
class ModelCase:
    """`ring` is a ring's capacity. `sliced` says whether torch_ref's Gemma reads only its live slots."""

    family: Literal["starcoder2", "gpt_neox", "llama", "gemma"]
    kv_heads: int | None = None
    dtype: torch.dtype = torch.bfloat16
    window: int | None = None
    ring: int | None = None
    page_size: int | None = None
    sliced: bool = True
    layers: int = 2

    @property
    def config(self) -> Config:
        heads = {"num_kv_heads": self.kv_heads} if self.kv_heads else {}
        return small_config(self.family, window=self.window, num_layers=self.layers, **heads)


def torch_model(
    case: ModelCase, provider: Provider | None = None, dtype: torch.dtype | None = None
) -> Decoder:
    if case.family == "starcoder2":
        model: Decoder = Starcoder2(case.config, provider or Maths())
    else:
        model = Gemma(case.config) if case.family == "gemma" else GPT(case.config)
    return randomised(model, case.dtype, dtype)


def jax_model(case: ModelCase, implementation: str | CpuBackend) -> jax_kv.Decoder:
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(torch_model(case), Path(folder))
        model = jax_kv.load_model(folder, dtype=jax_dtype(case.dtype), implementation=implementation)
        return jax.block_until_ready(model)


def _by_layer(layers: Iterable[Iterable[Tensor]]) -> Results:
    return {
        f"{name}[{layer}]": x
        for layer, stored in enumerate(layers)
        for name, x in zip(("keys", "values"), stored, strict=True)
    }


def _run_jax(
    case: ModelCase,
    implementation: str | CpuBackend,
    script: Script,
    capacity: int,
    tokens: Tensor,
    *input_pos: Tensor,
) -> Results:
    model = jax_model(case, implementation)
    cache = model.init_cache(BATCH, capacity, ring=case.ring is not None, page_size=case.page_size)
    step = jax.jit(lambda model, cache, tokens, given: model(tokens, cache, **given), donate_argnums=1)

    def call(tokens: Tensor, *rest: Tensor) -> Tensor:
        nonlocal cache
        given = {"input_pos": to_jax(rest[0][0])} if input_pos else {"mask": to_jax(rest[0])}
        logits, cache = step(model, cache, to_jax(tokens), given)
        return to_torch(logits)

    results = script.play(call, tokens, *input_pos)
    read = jax.jit(lambda cache: [cache.read(layer) for layer in range(case.config.num_layers)])
    return results | _by_layer(map(to_torch, stored) for stored in read(cache))


def _run_padded(model: Starcoder2, script: Script, capacity: int, tokens: Tensor) -> Results:
    cache = model.init_cache(BATCH, script.longest)
    results = script.play(lambda tokens, mask: model(tokens, mask, cache), tokens)
    real = first_slots(cache[0].lengths, script.longest)
    return results | _by_layer([as_read(x, real, capacity) for x in (c.keys, c.values)] for c in cache)


def _run_explicit(model: GPT, script: Script, capacity: int, tokens: Tensor, input_pos: Tensor) -> Results:
    results = script.play(
        lambda tokens, positions, _: model(tokens, positions[0], capacity), tokens, input_pos
    )
    return results | _by_layer(model.kv_caches)


def _run_static(model: Gemma, script: Script, capacity: int, tokens: Tensor, *, sliced: bool) -> Results:
    cache = model.init_cache(BATCH, tokens.shape[1] + 20)
    slots = torch.arange(tokens.shape[1], device=device())[None]
    results = script.play(
        lambda tokens, slots, mask: model(tokens, mask, cache, slots[0], sliced=sliced), tokens, slots
    )
    layers = zip(cache.keys, cache.values, strict=True)
    return results | _by_layer([as_read(x, cache.real, capacity) for x in layer] for layer in layers)


def _positioned_script(steps: int) -> tuple[Script, Tensor]:
    """A script with no padding, and its `input_pos [1, T]`. The second chunk overwrites part of the first."""
    calls = [("prefill", 0, 24), ("chunks", 24, 24), ("chunks", 30, 24)]
    calls += [("decode", 54 + step, 1) for step in range(steps)]
    masks = [torch.ones(BATCH, width, dtype=torch.bool, device=device()) for _, _, width in calls]
    positions = torch.cat([start + torch.arange(width, device=device()) for _, start, width in calls])
    return Script([phase for phase, _, _ in calls], masks), positions[None]


def check_model(judge: Judge, case: ModelCase, implementation: str | CpuBackend) -> None:
    if case.family in GPT.families:
        script, *input_pos = _positioned_script(STEPS)
        longest = int(input_pos[0].max()) + 1
    else:
        script, input_pos = Script.ragged(STEPS, short_chunk=False), []
        longest = script.longest
    tokens = Random(4).integers(case.config.vocab_size, *script.mask.shape)
    inputs = (script, case.ring or longest, tokens, *input_pos)

    def theirs(provider: Provider, dtype: torch.dtype) -> Results:
        model = torch_model(case, provider, dtype)
        if isinstance(model, Gemma):
            return _run_static(model, *inputs, sliced=case.sliced)
        return _run_explicit(model, *inputs) if isinstance(model, GPT) else _run_padded(model, *inputs)

    design = {"starcoder2": "padded prefill", "gemma": "static cache"}.get(case.family, "input_pos")
    judge.compare(
        f"model, {design}",
        implementation,
        case.dtype,
        lambda: _run_jax(case, implementation, *inputs),
        theirs,
        uses_provider=case.family == "starcoder2",
    )
