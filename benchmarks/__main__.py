"""Runs the benchmarks on the default device, and writes a table, JSON and plots."""

import argparse
import importlib.util
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence

from benchmarks.race import Race, Results, Wanted, reason
from benchmarks.text import spell_line

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of the GPU too.

PARTS = (
    "attention",
    "decoder",
    "paging",
    "packed",
    "sampling",
    "rollout",
    "generation",
    "perplexity",
    "sweep",
)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, add_exclusive = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--short", action="store_true", help="the headline attention races, with no download")
    add_exclusive("--skip-short", action="store_true", help="on a GPU, leave out the races of --short")
    add("--only", nargs="+", choices=PARTS, default=PARTS[:-1], help="default: all but the sweep")
    add("--match", nargs="+", default=[""], metavar="TEXT", help="only races with one of these in the title")
    add("--no-profile", action="store_true", help="on a GPU, leave out the profiler's device times")
    add("--rehearse", action="store_true", help="run the GPU's races on a CPU, tiny and interpreted")
    add("--out", type=pathlib.Path, default=pathlib.Path("reports"), help="the folder to write to")
    options = parser.parse_args(argv)
    if options.short:
        options.only = ["attention"]
    return options


def _gpu_races(options: argparse.Namespace, wanted: Wanted) -> Iterator[Race]:
    from benchmarks.gpu import attention, decoder, runner, sampling, sweep

    plans = []
    if "attention" in options.only:
        plans += [] if options.skip_short else attention.headline()
        plans += [] if options.short else attention.others()
    if "decoder" in options.only:
        plans += decoder.plans()
    if "sampling" in options.only:
        plans += sampling.plans()
    for plan in sweep.plans() if "sweep" in options.only else ():
        if wanted(plan.title):
            yield from runner.run([plan], profile=False)
    yield from runner.run([plan for plan in plans if wanted(plan.title)], profile=not options.no_profile)


def _cpu_races(options: argparse.Namespace, wanted: Wanted) -> Iterator[Race]:
    from benchmarks import attention

    repeats = 3 if options.short else 7
    if "attention" in options.only:
        yield from attention.races(repeats, options.short, wanted)
    if "sampling" in options.only:
        from benchmarks import sampling

        yield from sampling.races(repeats, wanted)
    if "sweep" in options.only:
        yield from attention.sweep(repeats, wanted)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if jax_kv could not run a race or answered wrongly. Times do not affect it."""
    options = _parse(argv)

    import jax

    from benchmarks import packed, paging, perplexity, report, rollout

    def wanted(title: str) -> bool:
        return any(text.lower() in title.lower() for text in options.match)

    def record(races: Iterator[Race]) -> None:
        for race in races:
            results.races[race.title] = race
            report.write(options.out, results)  # So that a run cut short leaves its results.
            print(report.markdown(race), flush=True)

    results, for_gpu = Results(), options.rehearse or jax.default_backend() == "gpu"
    record((_gpu_races if for_gpu else _cpu_races)(options, wanted))
    # On a GPU, --short and --skip-short each run only half of the plotted races.
    has_plotted_races = not (for_gpu and (options.short or options.skip_short))
    if has_plotted_races and importlib.util.find_spec("matplotlib"):
        from benchmarks import plots

        plots.write(options.out, results.races.values())
    if "paging" in options.only:
        record(paging.races(7, wanted))
    if "packed" in options.only:
        record(packed.races(7, wanted))
    try:  # These parts come last, since only they download models.
        if "rollout" in options.only:
            record(rollout.races(5, wanted))
        if "generation" in options.only:
            from benchmarks import generation  # Importing transformers is slow.

            record(generation.races(5, wanted))
        if "perplexity" in options.only:
            results.perplexities.update(perplexity.tables(wanted))
    except (OSError, ImportError) as error:
        results.notes.append(f"The pretrained models' benchmarks did not run: {reason(error)}")
        print(spell_line(results.notes[-1]))

    if results == Results():
        print("No race was selected: see --only and --match. 'decoder' needs a GPU.", file=sys.stderr)
        return 2
    report.write(options.out, results)
    print(f"Wrote {options.out / 'benchmarks.md'}.")
    return int(any(race.failed for race in results.races.values()))


if __name__ == "__main__":
    sys.exit(main())
