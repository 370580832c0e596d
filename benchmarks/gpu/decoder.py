"""A whole model's decode step, from tokens to logits. The weights are random, so nothing is downloaded."""

import functools
import pathlib
import tempfile

import numpy as np
import torch
from jax import Array, lax

import jax_kv
from benchmarks.gpu import jax_side, torch_side
from benchmarks.gpu.chain import Contestant, on_card
from benchmarks.gpu.llama import Llama
from benchmarks.gpu.runner import Plan, sized
from benchmarks.race import OURS, XLA
from benchmarks.workload import Workload, check_close
from jax_kv import KVCache

_LLAMA_1B = {"layers": 16, "heads": 32, "kv_heads": 8, "dim": 64, "inner": 8192, "vocab": 128_256}
_TINY = {"layers": 2, "heads": 4, "kv_heads": 2, "dim": 64, "inner": 128, "vocab": 256}
_TOLERANCE = 0.1  # bfloat16 through every layer, against float32.


@functools.cache
def _llama() -> Llama:
    return Llama(torch_side.device(), **(_LLAMA_1B if on_card() else _TINY))


@functools.cache
def _models() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        _llama().save(pathlib.Path(folder))
        return {
            name: jax_kv.load_model(folder, dtype="bfloat16", implementation=implementation)
            for name, implementation in {OURS: jax_side.kernel(), XLA: "xla"}.items()
        }


def _tokens(work: Workload) -> np.ndarray:
    return np.arange(work.batch, dtype=np.int32)


@functools.cache
def _expected(work: Workload) -> np.ndarray:
    step = _llama().decode_step(work.batch, torch_side.tensor(work.sequence).float())
    return step(torch_side.tensor(_tokens(work))).cpu().numpy()


def _check(name: str, work: Workload, logits: np.ndarray) -> None:
    check_close(name, logits.reshape(work.batch, -1), _expected(work), _TOLERANCE, work)


def _in_jax(name: str, work: Workload) -> Contestant:
    model = _models()[name]

    def make(sequence: Array) -> KVCache:
        def fill(layer: Array, cache: KVCache) -> KVCache:
            return jax_side.filled(cache, work, sequence, layer)

        return lax.fori_loop(0, _llama().layers, fill, model.init_cache(work.batch, work.capacity))

    states = jax_side.States(work.sequence, make, lambda cache: cache.rewind(1))
    check = functools.partial(_check, name, work)
    # One step is long enough to time, and its weights flush the L2.
    return jax_side.contestant(
        lambda tokens, model, cache: model(tokens, cache), _tokens(work)[:, None], model, states, 1, check
    )


def _in_torch(work: Workload) -> Contestant:
    def check(logits: torch.Tensor) -> None:
        _check("PyTorch", work, logits.float().cpu().numpy())

    def start() -> torch_side.Chain:
        step = _llama().decode_step(work.batch, torch_side.tensor(work.sequence))
        step(tokens := torch_side.tensor(_tokens(work)))  # Loads its kernels, which a capture cannot do.
        return torch_side.chain([step], tokens, check)

    return Contestant(start, appends=True)


def plans() -> list[Plan]:
    heads = {name: _LLAMA_1B[name] for name in ("heads", "kv_heads", "dim")}
    return [
        Plan(
            f"A decode step in the shape of Llama 3.2 1B, batch {batch}, {length:,} tokens",
            sized(Workload((length,) * batch, length, **heads)),
            {name: functools.partial(_in_jax, name) for name in (OURS, XLA)},
            {"PyTorch with SDPA, not compiled": _in_torch},
            attention_only=False,
        )
        for batch, length in ((1, 4096), (32, 2048))
    ]
