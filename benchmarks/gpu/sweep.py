"""Races the GPU kernel's tile settings, and names each workload's best as source code."""

import dataclasses
import functools

from benchmarks.gpu import jax_side
from benchmarks.gpu.attention import RAGGED, full, prefill
from benchmarks.gpu.runner import Plan, sized
from benchmarks.timing import Race
from benchmarks.workload import Workload
from jax_kv.backends.mosaic import tiles
from jax_kv.backends.mosaic.backend import PallasBackend

AS_CHOSEN = "as chosen"
_WORKLOADS = {
    "decode, 8 rows of 8,192": full(8, 8192),
    "decode, 8 rows of 1,024": full(8, 1024),
    "decode, ragged": RAGGED,
    "prefill of 2,048 tokens": prefill(2048),
}


def candidates(work: Workload) -> dict[str, PallasBackend]:
    """The back ends to try, each under the `repr` of its tiles."""
    if work.is_decode:
        usual = tiles.Tiles(block_q=16, block_k=64, stages=3, resident=2)
        changes = [{"stages": 2}, {"stages": 2, "resident": 3}, {"stages": 6, "resident": 1}]
        changes += [{"block_k": 32, "stages": 4}, {"smallest_share": 4}, {"segment_overhead": 2}]
    else:
        usual = tiles.Tiles(block_q=64, block_k=64, stages=2, resident=2)
        changes = [{"stages": 4, "resident": 1}, {"block_k": 32, "stages": 4}]
    settings = [dataclasses.replace(usual, **change) for change in changes]
    return {repr(setting): PallasBackend(tiles=setting) for setting in settings}


def name_the_best(race: Race) -> None:
    if tried := [name for name in race.appends if name != AS_CHOSEN]:
        best = min(tried, key=race.seconds.get)
        gain = race.seconds.get(AS_CHOSEN, float("nan")) / race.seconds[best]
        race.notes.append(f"Best, at {gain:.2f} times the speed of the tiles as chosen: `{best}`")


def plans() -> list[Plan]:
    """The candidates enter as peers, so one that does not fit or compile is reported and fails nothing."""

    def plan(title: str, work: Workload) -> Plan:
        tried = {
            name: functools.partial(jax_side.ours, implementation=backend)
            for name, backend in candidates(work).items()
        }
        return Plan(f"Sweep, {title}", work, {AS_CHOSEN: jax_side.ours}, tried, name_the_best)

    return [plan(title, sized(work)) for title, work in _WORKLOADS.items()]
