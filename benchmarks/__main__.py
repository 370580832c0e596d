"""Runs the benchmarks on the default device, and writes a table, JSON and plots."""

import argparse
import importlib.util
import itertools
import os
import pathlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of the GPU too.

PARTS = ("attention", "paging", "generation", "perplexity", "sweep")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few attention races, with no download")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS[:-1], help="'sweep' tries tile settings"
    )
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path("reports"), help="the folder to write to"
    )
    options = parser.parse_args()
    parts, repeats = ["attention"] if options.short else options.only, 3 if options.short else 7

    from benchmarks import attention, jax_side, paging, report

    suites, perplexities = [], {}
    if "attention" in parts:
        suites.append((attention.on_gpu if jax_side.on_gpu() else attention.on_cpu)(repeats, options.short))
    if "paging" in parts:
        suites.append(paging.scaling(repeats))
    if "sweep" in parts:
        suites.append(attention.sweep(repeats))
    if {"generation", "perplexity"} & set(parts):
        from benchmarks import models

        suites += [models.generation(repeats=5)] * ("generation" in parts)
        perplexities = models.perplexities() if "perplexity" in parts else {}

    races = []
    for race in itertools.chain(*suites):
        races.append(race)
        print(report.markdown(race), flush=True)
        report.write(options.out, races, perplexities)  # So that a run cut short leaves its results.
    report.write(options.out, races, perplexities)
    if "attention" in parts and importlib.util.find_spec("matplotlib"):
        report.plot(options.out, races)
    print(f"Wrote {options.out / 'benchmarks.md'}.")


if __name__ == "__main__":
    main()
