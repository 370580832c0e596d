"""Races the GPU kernel's tile settings, and names each workload's best as source code."""

import functools

from benchmarks.gpu import jax_side
from benchmarks.gpu.attention import RAGGED, full, prefill
from benchmarks.gpu.runner import Plan, sized
from benchmarks.race import Race
from benchmarks.workload import Workload
from jax_kv.backends.gpu.backend import PallasBackend
from jax_kv.backends.gpu.tiles import DecodeTiles, PrefillTiles

AS_CHOSEN = "as chosen"  # The tiles that the back end chooses by itself.
_WORKLOADS = {
    "decode, 8 rows of 8,192": full(8, 8192),
    "decode, 8 rows of 1,024": full(8, 1024),
    "decode, 8 rows of 8,192, D = 64": full(8, 8192, dim=64),  # The same tiles as int8 at D = 128.
    "decode, ragged": RAGGED,
    "a draft of 16 tokens, 8 rows of 8,192": full(8, 8192, tokens=16),
    "prefill of 2,048 tokens": prefill(2048),
}


def candidates(work: Workload) -> dict[str, PallasBackend]:
    """The back ends to try, each under the `repr` of its tiles."""
    if work.is_decode and work.tokens > 1:
        # A block's warps share the stages, and have 16 or 8 queries each.
        sizes = [(16, 2, 2), (32, 2, 2), (32, 3, 2), (32, 4, 1), (64, 3, 1)]
        teams = [DecodeTiles(64 // parts, *each, query_parts=parts) for parts in (4, 8) for each in sizes]
        return {repr(tiles): PallasBackend(decode=tiles) for tiles in teams}
    if work.is_decode:
        # Keys, stages and resident blocks. Settings that do not fit the card are listed as absent.
        sizes = [(16, 2, 1), (16, 3, 1), (16, 2, 2), (16, 3, 2), (32, 3, 1), (32, 3, 2)]
        settings = [*(DecodeTiles(8, *each) for each in sizes), DecodeTiles(8, 16, 3, 2, smallest_share=4)]
        return {repr(tiles): PallasBackend(decode=tiles) for tiles in settings}
    settings = [PrefillTiles(64, 64, 2, 4), PrefillTiles(128, 64, 2, 8), PrefillTiles(128, 32, 3, 4)]
    settings += [PrefillTiles(128, keys, stages, 8, specialised=True) for keys, stages in [(128, 2), (64, 4)]]
    return {repr(tiles): PallasBackend(prefill=tiles) for tiles in settings}


def name_the_best(race: Race) -> None:
    if alternatives := [name for name in race.appends if name != AS_CHOSEN]:
        best = min(alternatives, key=race.seconds.get)
        gain = race.seconds.get(AS_CHOSEN, float("nan")) / race.seconds[best]
        race.notes.append(f"Best, at {gain:.2f} times the speed of the tiles as chosen: {best}")


def plans() -> list[Plan]:
    """The candidates race as peers, so a setting that does not fit or compile is only reported."""

    def plan(title: str, work: Workload) -> Plan:
        alternatives = {
            name: functools.partial(jax_side.ours, implementation=backend)
            for name, backend in candidates(work).items()
        }
        return Plan(f"Sweep, {title}", work, {AS_CHOSEN: jax_side.ours}, alternatives, name_the_best)

    return [plan(title, sized(work)) for title, work in _WORKLOADS.items()]
