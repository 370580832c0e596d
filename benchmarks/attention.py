"""The races of one attention step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import jax_side, torch_side
from benchmarks.jax_side import ours
from benchmarks.timing import Measure, Race, Target, medians
from benchmarks.workload import Workload
from jax_kv import UnsupportedError
from jax_kv.backends.mosaic import tiles
from jax_kv.backends.mosaic.backend import PallasBackend
from jax_kv.backends.xla import XlaBackend

OURS, SDPA, JAX_NN, FLAX = (
    "jax_kv",
    "torch SDPA, sliced and packed",
    "jax.nn with lengths",
    "Flax decode=True",
)
COPY = "a copy of as many bytes"
Entry = tuple[Workload, Callable[[Workload], Measure]]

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
    moved, contestants[COPY] = jax_side.copy_bandwidth()
    seconds = medians(contestants, repeats)
    live_bytes = {name: entries[name][0].live_bytes for name in contestants if name in entries}
    live_bytes[COPY] = next(iter(live_bytes.values()))
    seconds[COPY] *= live_bytes[COPY] / moved
    return Race(title, seconds, targets, absent, live_bytes, **fields)


def _kinds(work: Workload) -> dict[str, Entry]:
    return {
        OURS: (work, ours),
        **{name: (work, functools.partial(ours, **kind)) for name, kind in _KINDS.items()},
    }


def on_cpu(repeats: int, short: bool) -> Iterator[Race]:
    for dtype, live in itertools.product(
        ("float32", "bfloat16"), (256, 4096) if short else (64, 256, 1024, 4096)
    ):
        work = Workload((live,) * 4, 8192, dtype)
        peers = {SDPA: torch_side.sdpa, JAX_NN: jax_side.jax_nn, FLAX: jax_side.flax_decode}
        targets = {
            256: [Target(JAX_NN, OURS, least=50), Target(FLAX, OURS, least=50)],
            4096: [Target(SDPA, OURS, least=1)],
        }
        entries = {name: (work, enter) for name, enter in {OURS: ours, **peers}.items()}
        plotted = live if dtype == "float32" else None
        yield race(
            f"Decode, {dtype}, 4 rows, {live:,} live of 8,192",
            entries,
            targets.get(live, []),
            repeats,
            live_tokens=plotted,
        )
    if short:
        return
    entries = {f"capacity {size:,}": (Workload((256,) * 4, size, "float32"), ours) for size in (512, 65_536)}
    yield race(
        "Decode, float32, 256 live",
        entries,
        [Target("capacity 65,536", "capacity 512", most=1.2)],
        5 * repeats,
    )

    rows = {"one of 4,096, seven of 64": (4096, *[64] * 7), "eight of 4,096": (4096,) * 8}
    entries = {name: (Workload(lengths, 8192, "float32"), ours) for name, lengths in rows.items()}
    yield race("Decode, float32, ragged rows", entries, [Target(*rows, most=0.3)], repeats)

    for dtype, live in (("float32", 4096), ("bfloat16", 4096), ("bfloat16", 256)):
        work, large = Workload((live,) * 4, 8192, dtype), "pages of 64, pool 16 times as large"
        entries = {**_kinds(work), large: (work, functools.partial(ours, page_size=64, num_pages=8192))}
        targets = [Target("pages of 64", OURS, most=1.3), Target(large, "pages of 64", most=1.1)]
        yield race(f"Kinds of cache, {dtype}, {live:,} live", entries, targets, 2 * repeats)


def on_gpu(repeats: int, short: bool) -> Iterator[Race]:
    def against_peers(title: str, work: Workload, speedup: float, *more: Target, **fields: Any) -> Race:
        entries = {name: (work, enter) for name, enter in {OURS: ours, **_GPU_PEERS}.items()}
        targets = [Target(peer, OURS, least=speedup) for peer in list(_GPU_PEERS)[:2]]
        return race(title, entries, [*targets, *more], repeats, **fields)

    for live in (16_384,) if short else (256, 1024, 4096, 16_384):
        bandwidth = [Target(COPY, OURS, least=0.9)] * (live == 16_384)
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
    """The kernel's tile settings on a GPU, and the XLA loop's block size elsewhere."""

    if jax_side.on_gpu():
        usual = tiles.Tiles(block_q=16, block_k=64, stages=3, resident=2)
        changes = [{"stages": 2}, {"stages": 2, "resident": 3}, {"stages": 4, "resident": 1}]
        changes += [{"stages": 6, "resident": 1}, {"block_k": 32, "stages": 4}, {"block_q": 64, "stages": 2}]
        changes += [{"smallest_share": 4}, {"segment_overhead": 2}]
        backends = {str(each): PallasBackend(tiles=dataclasses.replace(usual, **each)) for each in changes}
    else:
        usual = XlaBackend().on_cpu
        backends = {
            f"blocks of 2^{power} bytes": XlaBackend(dataclasses.replace(usual, block_bytes=2**power))
            for power in (20, 21, 22)
        }
    for name, lengths in {"even": (4096,) * 8, "ragged": (4096, *[128] * 7)}.items():
        work = Workload(lengths, 4096)
        entries = {
            setting: (work, functools.partial(ours, implementation=backend))
            for setting, backend in {"as chosen": None, **backends}.items()
        }
        yield race(f"Sweep, {name} rows", entries, [], repeats)
