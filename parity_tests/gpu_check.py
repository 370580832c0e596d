"""Checks jax_kv on this machine's GPU within a time limit. It installs and downloads nothing."""

import argparse
import dataclasses
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.text import spell_line
from parity_tests import NOT_ABOUT_THE_GPU, gpu_report
from parity_tests.stages import GRACE, Outcome, Stage, run_together

ROOT = Path(__file__).resolve().parent.parent
STAGES = "smoke", "headline", "parity", "kernel", "races", "decoder", "sweep"

# The environment is the user's, so other libraries' warnings and absent pytest plugins are no failure.
PYTEST = [
    *(sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--color=no", "-Wdefault"),
    *("-p", "parity_tests.shard", "-p", "parity_tests.journal", "-p", "no:cacheprovider"),
]
OUT_OF_TIME = 124  # The exit status, as of `timeout`.
# For each benchmark stage, a part of the title of the race that a rehearsal runs.
_REHEARSED = {"headline": "16,384 and", "races": "Prefill of 8,192", "decoder": "batch 1,", "sweep": "ragged"}


def plan(
    out: Path, workers: int, *, require_flash_attn: bool = False, rehearse: bool = False
) -> list[list[Stage]]:
    """The check as a list of rounds. A round's stages run side by side.

    Tests mostly compile, so they share the GPU, while a benchmark has the GPU to itself. A rehearsal runs
    the same commands on the CPU, but only one test or race of each stage. A stage's `limit` is only a
    weight here: `limited` turns it into seconds.
    """
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    environment |= {"JAX_PLATFORMS": "cpu"} if rehearse else {}
    # Autotuning takes most of a small program's compilation, and changes no test's verdict.
    xla_flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    untuned = environment | {"XLA_FLAGS": xla_flags}
    require_gpu = [] if rehearse else ["--require-gpu"]

    def tests(name: str, *arguments: str) -> Stage:
        shards = ["1/10000"] if rehearse else [f"{k}/{workers}" for k in range(1, workers + 1)]
        commands = []
        for k, shard in enumerate(shards, 1):
            path = out / f"{name}-{k}.json"  # The suite's closing table adds the environment to the journal.
            closing = [f"--parity-json={path}"] * (name == "parity")
            commands.append([*PYTEST, f"--shard={shard}", f"--journal={path}", *arguments, *closing])
        return Stage(name, commands, 200, untuned)

    def benchmark(name: str, weight: float, *arguments: str) -> list[Stage]:
        command = [sys.executable, "-m", "benchmarks", *arguments, "--out", str(out / name)]
        command += ["--rehearse", "--match", _REHEARSED[name]] * rehearse
        return [Stage(name, [command], weight, environment)]

    # Each group of launches has its own process, so that a hang or a crash does not hide the other groups.
    smoke = [
        [sys.executable, "-m", "parity_tests.smoke", kernel, *require_gpu, f"--results={out}/smoke-{k}.jsonl"]
        for k, kernel in enumerate(("decode", "prefill", "teams", "forms"), 1)
    ]
    parity = ["parity_tests", "-m", "not download", "--grid=cover", *require_gpu]
    parity += [f"--ignore=parity_tests/{name}" for name in NOT_ABOUT_THE_GPU]
    parity += ["--require-flash-attn"] * require_flash_attn
    return [
        [Stage("smoke", smoke, 120, untuned)],
        benchmark("headline", 110, "--short"),
        [tests("parity", *parity), tests("kernel", "tests/core", "-m", "kernel and not download")],
        benchmark("races", 170, "--only", "attention", "sampling", "--skip-short"),
        benchmark("decoder", 90, "--only", "decoder"),
        benchmark("sweep", 130, "--only", "sweep"),
    ]


def limited(rounds: Sequence[Sequence[Stage]], seconds: float) -> list[Stage]:
    """The stages of the first round, with limits that leave the later rounds their share of `seconds`."""
    stages = rounds[0]
    seconds -= 2 * GRACE * len(stages)
    total = sum(max(stage.limit for stage in each) for each in rounds)
    return [dataclasses.replace(stage, limit=seconds * stage.limit / total) for stage in stages]


def plan_retries(smoke: Stage, launches: Sequence[dict], out: Path) -> list[Stage]:
    """Stages that repeat the commands with a failed launch. A command's last argument is its `--results`."""
    failed = sorted({each["command"] for each in launches if each["state"] in gpu_report.SMOKE_FAILURES})
    stages = []
    for name, switches in gpu_report.RETRIES.items() if failed else ():
        commands = [
            [*smoke.commands[nth][:-1], f"--results={out}/{name}-{k}.jsonl"]
            for k, nth in enumerate(failed, 1)
        ]
        stages.append(Stage(name, commands, smoke.limit, {**smoke.environment, **switches}))
    return stages


def run(rounds: Sequence[Sequence[Stage]], out: Path, archive: Path, seconds: float) -> gpu_report.Verdict:
    """A failure stops no later stage, unless no smoke launch was right. Each round rewrites the report."""
    deadline = time.monotonic() + seconds
    outcomes: dict[str, Outcome] = {}
    waiting = list(rounds)

    def write_report() -> gpu_report.Verdict:
        later = [Outcome(stage.name, "not run", 0, 0) for stages in waiting for stage in stages]
        return gpu_report.write([*outcomes.values(), *later], out, archive)

    out.mkdir(parents=True, exist_ok=True)
    _keep_earlier_archive(archive)
    for path in gpu_report.files(out, [stage.name for stages in rounds for stage in stages]):
        path.unlink()
    try:
        while waiting and (stages := limited(waiting, deadline - time.monotonic()))[0].limit > 0:
            first = waiting.pop(0)[0]
            _run_round(stages, outcomes, out)
            if first.name == "smoke":
                retries = plan_retries(first, gpu_report.read_launches(outcomes["smoke"], out), out)
                if retries:
                    waiting.insert(0, retries)
                    write_report()
                    continue
            write_report()
            if first.name in gpu_report.SMOKE_STAGES and _nothing_works(outcomes, out):
                break
    finally:
        verdict = write_report()
    return verdict


def _keep_earlier_archive(archive: Path) -> None:
    if archive.exists():
        names = (archive.with_name(f"earlier-{nth}-{archive.name}") for nth in itertools.count(1))
        archive.rename(next(name for name in names if not name.exists()))


def _run_round(stages: Sequence[Stage], outcomes: dict[str, Outcome], out: Path) -> None:
    """Runs the stages with the switches that cured smoke, if any did, and adds their outcomes."""
    print("Running", " and ".join(f"{s.name} (at most {s.limit:.0f} s)" for s in stages), flush=True)
    cure = gpu_report.find_cure(outcomes.values())
    stages = [dataclasses.replace(stage, environment={**stage.environment, **cure}) for stage in stages]
    for stage in stages:  # This stands if the round is interrupted.
        outcomes[stage.name] = Outcome(
            stage.name, "interrupted", 0, stage.limit, "", [None] * len(stage.commands)
        )
    for ended in run_together(stages, out, ROOT):
        outcomes[ended.name] = outcome = gpu_report.judge(ended, out)
        print(f"  {outcome.name} {outcome.status} after {outcome.seconds:.0f} s", flush=True)
        for each in gpu_report.read_launches(outcome, out):
            print(spell_line(f"    {each['launch']}: {each['state']}, {each['detail']}"), flush=True)


def _nothing_works(outcomes: dict[str, Outcome], out: Path) -> bool:
    launches = [each for outcome in outcomes.values() for each in gpu_report.read_launches(outcome, out)]
    return outcomes["smoke"].status == "failed" and not any(each["right"] for each in launches)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m parity_tests.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES[:-1], help="default: all but the sweep")
    add("--seconds", type=float, help="the limit of the whole check (default: 570, or 3000 to rehearse)")
    add("--out", type=Path, default=ROOT / "reports/gpu-check", help="for the report and logs")
    add("--archive", type=Path, help="the report and logs in one file (default: OUT/gpu-check.tar.gz)")
    add("--require-flash-attn", action="store_true", help="fail without flash-attn 2 or 3")
    add("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    add(
        "--workers",
        type=int,
        default=min(6, max(1, (os.cpu_count() or 1) // 3)),
        help="processes for each of the two test stages (default here: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.seconds is None:
        args.seconds = 3000 if args.rehearse else 570
    if args.workers < 1:
        parser.error(f"--workers must be at least 1; got {args.workers}")
    if not args.seconds > 4 * GRACE:
        parser.error(f"--seconds must be more than {4 * GRACE:g}; got {args.seconds:g}")

    out = args.out.expanduser().resolve()
    archive = (args.archive or out / "gpu-check.tar.gz").expanduser().resolve()
    rounds = plan(out, args.workers, require_flash_attn=args.require_flash_attn, rehearse=args.rehearse)
    rounds = [chosen for stages in rounds if (chosen := [s for s in stages if s.name in args.stages])]
    verdict = run(rounds, out, archive, args.seconds)
    print((out / "report.md").read_text(encoding="utf-8"), f"Written to {out}, and {archive}", sep="\n")
    return {"passed": 0, "out of time": OUT_OF_TIME}.get(verdict, 1)


if __name__ == "__main__":
    # A cancelled job must take its stages with it, or they would go on holding the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
