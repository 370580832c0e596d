"""Checks jax_kv on this machine's GPU within a time limit. It installs and downloads nothing."""

import argparse
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from parity_tests import NOT_ABOUT_THE_GPU, gpu_report
from parity_tests.stages import GRACE, Outcome, Stage, run_together

ROOT = Path(__file__).resolve().parent.parent
STAGES = "smoke", "headline", "parity", "kernel", "races", "decoder", "sweep"

# The environment is the user's, so other libraries' deprecations and absent pytest plugins are no failure.
PYTEST = [
    *(sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--color=no"),
    *("-p", "parity_tests.shard", "-p", "parity_tests.journal", "-p", "no:cacheprovider"),
    *(f"-Wdefault::{kind}" for kind in ("DeprecationWarning", "FutureWarning", "pytest.PytestWarning")),
]
_FIXED_LIMITS = "smoke", "headline"  # The other stages share the time that is left.
# For each benchmark stage, a part of the title of the race that a rehearsal runs.
_REHEARSED = {"headline": "16,384 and", "races": "Prefill of 8,192", "decoder": "batch 1,", "sweep": "ragged"}


def plan(
    out: Path, workers: int, *, require_flash_attn: bool = False, rehearse: bool = False
) -> list[list[Stage]]:
    """The check as a list of rounds. A round's stages run side by side.

    Tests mostly compile, so they share the GPU, while a benchmark has the GPU to itself. A rehearsal runs
    the same commands on the CPU, but only one test or race of each stage.
    """
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    environment |= {"JAX_PLATFORMS": "cpu"} if rehearse else {}
    # Autotuning takes most of a small program's compilation, and changes no test's verdict.
    xla_flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    untuned = environment | {"XLA_FLAGS": xla_flags}
    require_gpu, slowdown = ([], 10) if rehearse else (["--require-gpu"], 1)

    def tests(name: str, *arguments: str) -> Stage:
        shards = ["1/10000"] if rehearse else [f"{k}/{workers}" for k in range(1, workers + 1)]
        commands = []
        for k, shard in enumerate(shards, 1):
            path = out / f"{name}-{k}.json"  # The suite's closing table adds the environment to the journal.
            closing = [f"--parity-json={path}"] * (name == "parity")
            commands.append([*PYTEST, f"--shard={shard}", f"--journal={path}", *arguments, *closing])
        return Stage(name, commands, 200, untuned)

    def benchmark(name: str, limit: float, *arguments: str) -> list[Stage]:
        command = [sys.executable, "-m", "benchmarks", *arguments, "--out", str(out / name)]
        command += ["--rehearse", "--match", _REHEARSED[name]] * rehearse
        return [Stage(name, [command], limit * slowdown, environment)]

    # Each group of launches has its own process, so that a hang or a crash does not hide the other groups.
    smoke = [
        [sys.executable, "-m", "parity_tests.smoke", kernel, *require_gpu, f"--results={out}/smoke-{k}.jsonl"]
        for k, kernel in enumerate(("decode", "prefill", "forms"), 1)
    ]
    parity = ["parity_tests", "-m", "not download", "--grid=cover", *require_gpu]
    parity += [f"--ignore=parity_tests/{name}" for name in NOT_ABOUT_THE_GPU]
    parity += ["--require-flash-attn"] * require_flash_attn
    return [
        [Stage("smoke", smoke, 60 * slowdown, untuned)],
        benchmark("headline", 75, "--short"),
        [tests("parity", *parity), tests("kernel", "tests/core", "-m", "kernel and not download")],
        benchmark("races", 130, "--only", "attention", "--skip-short"),
        benchmark("decoder", 90, "--only", "decoder"),
        benchmark("sweep", 130, "--only", "sweep"),
    ]


def limited(rounds: Sequence[Sequence[Stage]], seconds: float) -> list[Stage]:
    """The stages of the first round, with limits that leave the later rounds their share of `seconds`.

    Outside `_FIXED_LIMITS`, a stage's planned `limit` is its weight in that division.
    """
    stages, seconds = rounds[0], seconds - 2 * GRACE * len(rounds[0])
    total = sum(max(stage.limit for stage in each) for each in rounds)

    def limit(stage: Stage) -> float:
        return min(stage.limit, seconds) if stage.name in _FIXED_LIMITS else seconds * stage.limit / total

    return [dataclasses.replace(stage, limit=limit(stage)) for stage in stages]


def run(rounds: Sequence[Sequence[Stage]], out: Path, archive: Path, seconds: float) -> bool:
    """A failure stops no later stage, unless no smoke launch was right. Each round rewrites the report."""
    deadline = time.monotonic() + seconds
    outcomes = {stage.name: Outcome(stage.name, "not run", 0, 0) for stages in rounds for stage in stages}
    out.mkdir(parents=True, exist_ok=True)
    for path in gpu_report.files(out, list(outcomes)):
        path.unlink()
    try:
        for nth in range(len(rounds)):
            stages = limited(rounds[nth:], deadline - time.monotonic())
            if stages[0].limit <= 0:
                break
            print("Running", " and ".join(f"{s.name} (at most {s.limit:.0f} s)" for s in stages), flush=True)
            outcomes |= {s.name: Outcome(s.name, "interrupted", 0, s.limit) for s in stages}
            for outcome in run_together(stages, out, ROOT):
                outcomes[outcome.name] = outcome
                print(f"  {outcome.name} {outcome.status} after {outcome.seconds:.0f} s", flush=True)
            gpu_report.write(list(outcomes.values()), out, archive)
            if stages[0].name == "smoke":
                launches = gpu_report.smoke_results(out)
                print(*(f"  {each['launch']}: {each['detail']}" for each in launches), sep="\n", flush=True)
                if not any(each["right"] for each in launches):
                    break
    finally:
        passed = gpu_report.write(list(outcomes.values()), out, archive)
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m parity_tests.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES[:-1], help="default: all but the sweep")
    add("--seconds", type=float, default=570, help="the limit of the whole check (default: %(default)s)")
    add("--out", type=Path, default=ROOT / "reports/gpu-check", help="for the report and logs")
    add("--archive", type=Path, help="the report and logs in one file (default: OUT/gpu-check.tar.gz)")
    add("--require-flash-attn", action="store_true", help="fail without the flash-attn package")
    add("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    add(
        "--workers",
        type=int,
        default=min(6, max(1, (os.cpu_count() or 1) // 3)),
        help="processes for each of the two test stages (default here: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.workers < 1:
        parser.error(f"--workers must be at least 1; got {args.workers}")
    if not args.seconds > 4 * GRACE:
        parser.error(f"--seconds must be more than {4 * GRACE:g}; got {args.seconds:g}")

    out = args.out.expanduser().resolve()
    archive = (args.archive or out / "gpu-check.tar.gz").expanduser().resolve()
    rounds = plan(out, args.workers, require_flash_attn=args.require_flash_attn, rehearse=args.rehearse)
    rounds = [chosen for stages in rounds if (chosen := [s for s in stages if s.name in args.stages])]
    passed = run(rounds, out, archive, args.seconds)
    print((out / "report.md").read_text(encoding="utf-8"), f"Written to {out}, and {archive}", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    # A cancelled job must take its stages with it, or they would go on holding the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
