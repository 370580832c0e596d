"""Runs races on the device: every wall time first, and then the profiler's times."""

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from benchmarks.draw import Draw
from benchmarks.gpu import jax_side, profiler, torch_side
from benchmarks.gpu.chain import Chain, Contestant, large_array_size, on_card
from benchmarks.race import MEMORY, Race, reason
from benchmarks.text import spell_lines
from benchmarks.workload import Workload

_PROGRAMS_AT_ONCE = 5  # Races are gathered until they have this many programs to compile at once.
Work = TypeVar("Work", Workload, Draw)
Enter = Callable[[Work], Contestant]  # Sets a contestant up for a workload, and starts its compilation.


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Work]):
    """A race to run. An error in `ours` fails the benchmark, while an error in `peers` is only reported."""

    title: str
    work: Work
    ours: dict[str, Enter[Work]]
    peers: dict[str, Enter[Work]] = dataclasses.field(default_factory=dict)
    conclude: Callable[[Race], None] = lambda race: None  # Adds bounds and notes, given the times.
    attention_only: bool = True  # Whether the workload's bytes and arithmetic are all that a step does.


def sized(work: Workload) -> Workload:
    """The workload itself on a GPU. For a rehearsal on a CPU, a tiny workload of the same kind."""
    if on_card():
        return work
    lengths = tuple(24 + min(length // 128, 48) for length in work.lengths[:2])
    tokens = lengths[0] if work.tokens == work.lengths[0] else work.tokens
    heads = {"heads": 4, "kv_heads": min(2, work.kv_heads), "dim": work.dim if work.latent else 64}
    return Workload(lengths, 128, work.dtype, tokens, **heads, latent=work.latent, chunk=work.chunk and 24)


def _wall_seconds(chain: Chain) -> float:
    chain.warm_up()
    seconds = chain.wall_seconds(repeats=15 if on_card() else 1)
    return seconds if on_card() else max(seconds, 1e-9)


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written in a second, by the faster of the two frameworks' copies."""
    return 2 * 4 * large_array_size() / min(_wall_seconds(side.copy()) for side in (jax_side, torch_side))


@contextlib.contextmanager
def _recording_failure(plan: Plan, race: Race, name: str) -> Iterator[None]:
    """An error marks contestant `name` as absent, and the race goes on."""
    try:
        yield
    except Exception as error:
        race.absent[name] = reason(error)
        if name in plan.ours:
            race.failed = True
            print(spell_lines(traceback.format_exc()), file=sys.stderr)


def _prepare(plan: Plan) -> tuple[Plan, Race, dict[str, Contestant]]:
    race, contestants = Race(plan.title, {}), {}
    for name, enter in (plan.ours | plan.peers).items():
        with _recording_failure(plan, race, name):
            contestants[name] = enter(plan.work)
    return plan, race, contestants


def _time(plan: Plan, race: Race, contestants: dict[str, Contestant]) -> None:
    for name, contestant in contestants.items():
        with _recording_failure(plan, race, name):
            race.seconds[name] = _wall_seconds(contestant.start())
            race.appends[name] = contestant.appends
    if plan.attention_only and not plan.work.is_decode:
        race.flops = plan.work.flops
    elif plan.attention_only:
        with _recording_failure(plan, race, MEMORY):
            race.seconds[MEMORY] = plan.work.live_bytes / copy_bandwidth()
            race.live_bytes = dict.fromkeys(race.seconds, plan.work.live_bytes)
    plan.conclude(race)


def _profile(race: Race, contestants: dict[str, Contestant]) -> None:
    failures: dict[str, list[str]] = {}
    for name in race.appends:
        try:
            chain = contestants[name].start()
            chain.warm_up()
            race.device[name] = profiler.device_time(chain)
        except Exception as error:
            failures.setdefault(reason(error), []).append(name)
        chain = None  # Frees the chain's caches before the next chain allocates its own.
    race.notes += [f"No device time for {'; '.join(names)}: {why}" for why, names in failures.items()]


def run(plans: Sequence[Plan], *, profile: bool = True) -> Iterator[Race]:
    """Yields each race when it has wall times, and again when it has device times.

    The profiler comes last because it slows launches once attached, and so that its crash loses no wall time.
    """
    waiting, timed = [], []
    for plan in plans:
        waiting.append(_prepare(plan))
        if plan is plans[-1] or sum(len(plan.ours) for plan, _, _ in waiting) >= _PROGRAMS_AT_ONCE:
            jax_side.wait_for_compilers()
            for entry in waiting:
                _time(*entry)
                yield entry[1]
            waiting, timed = [], timed + waiting
    for _, race, contestants in timed if profile else ():
        _profile(race, contestants)
        yield race
