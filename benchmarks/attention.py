"""The races of one attention step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import jax_side, torch_side
from benchmarks.jax_side import ours
from benchmarks.timing import MEMORY, Measure, Race, Target, medians
from benchmarks.workload import Workload
from jax_kv import UnsupportedError
from jax_kv.backends.cpu.backend import CpuBackend, Tiles
from jax_kv.backends.cpu.library import LIBRARY
from jax_kv.backends.mosaic import tiles
from jax_kv.backends.mosaic.backend import PallasBackend

OURS, SDPA, JAX_NN, FLAX = (
    "jax_kv",
    "torch SDPA, sliced and packed",
    "jax.nn with lengths",
    "Flax decode=True",
)
XLA = 'jax_kv, implementation="xla"'
_DECODE_TOKENS = 16  # With more, the arithmetic is the limit and not the memory.
Entry = tuple[Workload, Callable[[Workload], Measure]]

_DTYPES = "float32", "bfloat16"
_GPU_PEERS = {
    "flash-attn": functools.partial(torch_side.flash, provider="flash-attn"),
    "PyTorch's flash kernels": functools.partial(torch_side.flash, provider="torch"),
    "cuDNN through jax.nn": functools.partial(jax_side.jax_nn, implementation="cudnn"),
    "FlashInfer": torch_side.flashinfer,
}
_KINDS = {
    "pages of 64": {"page_size": 64},
    "pages of 16": {"page_size": 16},
    "ring": {"ring": True},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
}


def race(title: str, entries: dict[str, Entry], targets: list[Target], repeats: int, **fields: Any) -> Race:
    """A peer that cannot take part is listed with the reason. A wrong answer from anyone stops the run."""
    contestants, absent = {}, {}
    for name, (work, enter) in entries.items():
        try:
            contestants[name] = enter(work)
        except AssertionError:
            raise
        except Exception as error:
            if name not in _GPU_PEERS and not isinstance(error, UnsupportedError):
                raise
            absent[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
    if max(work.tokens for work, _ in entries.values()) > _DECODE_TOKENS:
        return Race(title, medians(contestants, repeats), targets, absent, **fields)
    moved, contestants[MEMORY] = (
        jax_side.copy_bandwidth() if jax_side.on_gpu() else torch_side.read_bandwidth()
    )
    seconds = medians(contestants, repeats)
    live_bytes = {name: entries[name][0].live_bytes for name in contestants if name in entries}
    live_bytes[MEMORY] = next(iter(live_bytes.values()))
    seconds[MEMORY] *= live_bytes[MEMORY] / moved
    return Race(title, seconds, targets, absent, live_bytes, **fields)


def _on(implementation: object) -> Callable[[Workload], Measure]:
    return functools.partial(ours, implementation=implementation)


def _kinds(work: Workload) -> dict[str, Entry]:
    return {
        OURS: (work, ours),
        **{name: (work, functools.partial(ours, **kind)) for name, kind in _KINDS.items()},
    }


def on_cpu(repeats: int, short: bool) -> Iterator[Race]:
    yield from _cpu_decode(repeats, short)
    yield from _cpu_prefill(repeats)
    if not short:
        yield from _cpu_costs(repeats)


def _cpu_decode(repeats: int, short: bool) -> Iterator[Race]:
    contestants = {OURS: ours, XLA: _on("xla"), SDPA: torch_side.sdpa}
    if not short:
        contestants |= {JAX_NN: jax_side.jax_nn, FLAX: jax_side.flax_decode}
    targets = {
        256: [Target(SDPA, OURS, least=1), Target(JAX_NN, OURS, least=50), Target(FLAX, OURS, least=50)],
        4096: [Target(SDPA, OURS, least=2)],
    }
    for dtype, live in itertools.product(_DTYPES, targets if short else (64, 256, 1024, 4096)):
        work = Workload((live,) * 4, 8192, dtype)
        yield race(
            f"Decode, {dtype}, 4 rows, {live:,} live of 8,192",
            {name: (work, enter) for name, enter in contestants.items()},
            targets.get(live, []),
            repeats,
            live_tokens=live if dtype == "float32" else None,
        )


def _cpu_prefill(repeats: int) -> Iterator[Race]:
    peers = {
        "torch SDPA, enable_gqa": functools.partial(torch_side.causal_sdpa, repeated=False),
        "torch SDPA, keys repeated": functools.partial(torch_side.causal_sdpa, repeated=True),
    }
    for dtype in _DTYPES:
        work = Workload((2048,), 2048, dtype, tokens=2048, heads=9, kv_heads=3, dim=64)
        yield race(
            f"Prefill, {dtype}, 2,048 tokens, 9 heads over 3, D = 64",
            {name: (work, enter) for name, enter in {OURS: ours, XLA: _on("xla"), **peers}.items()},
            [Target(peer, OURS, least=1.25) for peer in peers],
            repeats,
        )


def _cpu_costs(repeats: int) -> Iterator[Race]:
    """What the cost of a step follows, and what it does not."""
    entries = {f"capacity {size:,}": (Workload((256,) * 4, size, "float32"), ours) for size in (512, 65_536)}
    targets = [Target("capacity 65,536", "capacity 512", most=1.2)]
    yield race("Decode, float32, 256 live", entries, targets, 2 * repeats)

    rows = {"one of 4,096, seven of 64": (4096, *[64] * 7), "eight of 4,096": (4096,) * 8}
    entries = {name: (Workload(lengths, 8192, "float32"), ours) for name, lengths in rows.items()}
    yield race("Decode, float32, ragged rows", entries, [Target(*rows, most=0.3)], repeats)

    work = Workload((65_536,), 65_536, heads=8, kv_heads=1)
    contestants = {
        OURS: ours,
        "on one core": _on(CpuBackend(tiles=Tiles(thread_work=2**62))),
        SDPA: torch_side.sdpa,
    }
    entries = {name: (work, enter) for name, enter in contestants.items()}
    targets = [Target("on one core", OURS, least=1.5)]
    yield race("Decode, bfloat16, MQA, one row of 65,536", entries, targets, repeats)

    large = "pages of 64, pool 16 times as large"
    targets = [Target(pages, OURS, most=1.15) for pages in ("pages of 64", "pages of 16")]
    targets += [Target("int8", OURS, most=1), Target(large, "pages of 64", most=1.1)]
    for dtype in _DTYPES:
        work = Workload((4096,) * 4, 8192, dtype)
        entries = {**_kinds(work), large: (work, functools.partial(ours, page_size=64, num_pages=8192))}
        yield race(f"Kinds of cache, {dtype}, 4,096 live", entries, targets, 2 * repeats)


def on_gpu(repeats: int, short: bool) -> Iterator[Race]:
    def against_peers(title: str, work: Workload, speedup: float, *more: Target, **fields: Any) -> Race:
        entries = {name: (work, enter) for name, enter in {OURS: ours, **_GPU_PEERS}.items()}
        targets = [Target(peer, OURS, least=speedup) for peer in list(_GPU_PEERS)[:2]]
        return race(title, entries, [*targets, *more], repeats, **fields)

    for live in (16_384,) if short else (256, 1024, 4096, 16_384):
        bandwidth = [Target(MEMORY, OURS, least=0.9)] * (live == 16_384)
        yield against_peers(
            f"Decode, 8 full rows of {live:,}", Workload((live,) * 8, live), 1, *bandwidth, live_tokens=live
        )
    yield against_peers(
        "Decode, one row of 16,384 and 15 of 128", Workload((16_384, *[128] * 15), 16_384), 1.5
    )
    if short:
        return
    yield against_peers("Decode, 2 rows, 2,048 live of 65,536", Workload((2048,) * 2, 65_536), 1.5)
    yield against_peers("Four new tokens, 8 rows of 8,192", Workload((8192,) * 8, 8192, tokens=4), 1.5)
    yield against_peers(
        "Two new tokens, MQA, 8 rows of 8,192", Workload((8192,) * 8, 8192, tokens=2, kv_heads=1), 1.5
    )
    yield against_peers("Prefill of 2,048 tokens", Workload((2048,), 2048, tokens=2048), 1)
    yield race("Kinds of cache, 8 rows of 8,192", _kinds(Workload((8192,) * 8, 8192)), [], repeats)


def sweep(repeats: int) -> Iterator[Race]:
    """The tile settings of this device's kernel, and the CPU kernel's instruction sets."""
    if jax_side.on_gpu():
        usual = tiles.Tiles(block_q=16, block_k=64, stages=3, resident=2)
        changes = [{"stages": 2}, {"stages": 2, "resident": 3}, {"stages": 4, "resident": 1}]
        changes += [{"stages": 6, "resident": 1}, {"block_k": 32, "stages": 4}, {"block_q": 64, "stages": 2}]
        changes += [{"smallest_share": 4}, {"segment_overhead": 2}]
        backends = {str(each): PallasBackend(tiles=dataclasses.replace(usual, **each)) for each in changes}
    else:
        changes = [{"few_queries": 0}, {"split_keys": 64}, {"split_keys": 4096}, {"thread_work": 2**62}]
        backends = {str(each): CpuBackend(tiles=Tiles(**each)) for each in changes}
        backends |= {name: CpuBackend(name) for name in LIBRARY.instruction_sets}
    for name, lengths in {"even": (4096,) * 8, "ragged": (4096, *[128] * 7)}.items():
        work = Workload(lengths, 4096)
        entries = {
            setting: (work, _on(backend)) for setting, backend in {"as chosen": None, **backends}.items()
        }
        yield race(f"Sweep, {name} rows", entries, [], repeats)
