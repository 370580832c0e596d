"""The races of one attention step on a CPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import jax_side, torch_side
from benchmarks.jax_side import ours
from benchmarks.race import MEMORY, OURS, XLA, Bound, Race, Wanted, reason
from benchmarks.timing import Measure, medians
from benchmarks.workload import KINDS, Workload
from jax_kv import UnsupportedError
from jax_kv.backends.cpu.backend import CpuBackend, Tiles
from jax_kv.backends.cpu.library import LIBRARY

SDPA, JAX_NN, FLAX = "torch SDPA, sliced and packed", "jax.nn.dot_product_attention", "Flax decode=True"
Entry = tuple[Workload, Callable[[Workload], Measure]]  # A workload, and what sets a contestant up for it.
Planned = functools.partial[Race]  # A call of `race` with its arguments bound.

_DTYPES = "float32", "bfloat16"


def race(title: str, entries: dict[str, Entry], bounds: list[Bound], repeats: int, **fields: Any) -> Race:
    """A contestant that cannot take part, or answers wrongly, is listed with the reason."""
    contestants, absent = {}, {}
    for name, (work, enter) in entries.items():
        try:
            contestants[name] = enter(work)
        except Exception as error:
            absent[name] = reason(error)
            if getattr(enter, "func", enter) is ours and not isinstance(error, UnsupportedError):
                fields["failed"] = True
    if not contestants or not all(work.is_decode for work, _ in entries.values()):
        return Race(title, medians(contestants, repeats), bounds, absent, **fields)
    bytes_read, contestants[MEMORY] = torch_side.read_bandwidth()
    seconds = medians(contestants, repeats)
    live_bytes = {name: entries[name][0].live_bytes for name in contestants if name in entries}
    live_bytes[MEMORY] = next(iter(live_bytes.values()))
    seconds[MEMORY] *= live_bytes[MEMORY] / bytes_read
    return Race(title, seconds, bounds, absent, live_bytes, **fields)


def _plan(title: str, *arguments: Any, **fields: Any) -> Planned:
    return functools.partial(race, title, *arguments, **fields)


def _on(implementation: str | CpuBackend | None) -> Callable[[Workload], Measure]:
    return functools.partial(ours, implementation=implementation)


def _kinds(work: Workload) -> dict[str, Entry]:
    return {
        OURS: (work, ours),
        **{name: (work, functools.partial(ours, **kind)) for name, kind in KINDS.items()},
    }


def races(repeats: int, short: bool, wanted: Wanted) -> Iterator[Race]:
    plans = itertools.chain(_decode(repeats, short), _prefill(repeats), () if short else _costs(repeats))
    return (plan() for plan in plans if wanted(plan.args[0]))


def _decode(repeats: int, short: bool) -> Iterator[Planned]:
    contestants = {OURS: ours, XLA: _on("xla"), SDPA: torch_side.sdpa}
    if not short:
        contestants |= {JAX_NN: jax_side.jax_nn, FLAX: jax_side.flax_decode}
    bounds = {
        256: [
            Bound(SDPA, OURS, at_least=1),
            Bound(JAX_NN, OURS, at_least=50),
            Bound(FLAX, OURS, at_least=50),
        ],
        4096: [Bound(SDPA, OURS, at_least=2)],
    }
    for dtype, live in itertools.product(_DTYPES, bounds if short else (64, 256, 1024, 4096)):
        work = Workload((live,) * 4, 8192, dtype)
        yield _plan(
            f"Decode, {dtype}, 4 rows, {live:,} live of 8,192",
            {name: (work, enter) for name, enter in contestants.items()},
            bounds.get(live, []),
            repeats,
            live_tokens=live if dtype == "float32" else None,
            highlighted={256: (JAX_NN, FLAX), 4096: (SDPA,)}.get(live, ()),
        )


def _prefill(repeats: int) -> Iterator[Planned]:
    peers = {
        "torch SDPA, enable_gqa": functools.partial(torch_side.causal_sdpa, repeated=False),
        "torch SDPA, keys repeated": functools.partial(torch_side.causal_sdpa, repeated=True),
    }
    for dtype in _DTYPES:
        work = Workload((2048,), 2048, dtype, tokens=2048, heads=9, kv_heads=3, dim=64)
        yield _plan(
            f"Prefill, {dtype}, 2,048 tokens, 9 heads over 3, D = 64",
            {name: (work, enter) for name, enter in {OURS: ours, XLA: _on("xla"), **peers}.items()},
            [Bound(peer, OURS, at_least=1.25) for peer in peers],
            repeats,
        )


def _costs(repeats: int) -> Iterator[Planned]:
    """How a step's time depends on capacity, ragged rows, cores and the kind of cache."""
    entries = {f"capacity {size:,}": (Workload((256,) * 4, size, "float32"), ours) for size in (512, 65_536)}
    bounds = [Bound("capacity 65,536", "capacity 512", at_most=1.2)]
    yield _plan("Decode, float32, 256 live", entries, bounds, 2 * repeats)

    rows = {"one of 4,096, seven of 64": (4096, *[64] * 7), "eight of 4,096": (4096,) * 8}
    entries = {name: (Workload(lengths, 8192, "float32"), ours) for name, lengths in rows.items()}
    yield _plan("Decode, float32, ragged rows", entries, [Bound(*rows, at_most=0.3)], repeats)

    work = Workload((65_536,), 65_536, heads=8, kv_heads=1)
    contestants = {
        OURS: ours,
        "on one core": _on(CpuBackend(tiles=Tiles(thread_work=2**62))),
        SDPA: torch_side.sdpa,
    }
    entries = {name: (work, enter) for name, enter in contestants.items()}
    bounds = [Bound("on one core", OURS, at_least=1.5)]
    yield _plan("Decode, bfloat16, MQA, one row of 65,536", entries, bounds, repeats)

    large = "pages of 64, pool 16 times as large"
    bounds = [Bound(pages, OURS, at_most=1.15) for pages in ("pages of 64", "pages of 16")]
    bounds += [Bound("int8", OURS, at_most=1), Bound(large, "pages of 64", at_most=1.1)]
    for dtype in _DTYPES:
        work = Workload((4096,) * 4, 8192, dtype)
        entries = {**_kinds(work), large: (work, functools.partial(ours, page_size=64, num_pages=8192))}
        yield _plan(f"Kinds of cache, {dtype}, 4,096 live", entries, bounds, 2 * repeats)


def sweep(repeats: int, wanted: Wanted) -> Iterator[Race]:
    """The CPU kernel's tile settings and instruction sets."""
    changes = [{"few_queries": 0}, {"split_keys": 64}, {"split_keys": 4096}, {"thread_work": 2**62}]
    backends = {repr(Tiles(**each)): CpuBackend(tiles=Tiles(**each)) for each in changes}
    backends = {"as chosen": None, **backends} | {name: CpuBackend(name) for name in LIBRARY.instruction_sets}
    for name, lengths in {"even": (4096,) * 8, "ragged": (4096, *[128] * 7)}.items():
        work = Workload(lengths, 4096)
        entries = {setting: (work, _on(backend)) for setting, backend in backends.items()}
        if wanted(title := f"Sweep, {name} rows"):
            yield race(title, entries, [], repeats)
