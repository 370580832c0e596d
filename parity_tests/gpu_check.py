"""Checks jax_kv on this machine's GPU in under eight minutes. It installs and downloads nothing."""

import argparse
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from parity_tests.report import Report, table
from parity_tests.stages import Outcome, Stage, run_together

ROOT = Path(__file__).resolve().parent.parent

# The environment is the user's, so other libraries' deprecations and absent pytest plugins are no failure.
PYTEST = [
    *(sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--color=no"),
    *("-p", "parity_tests.shard", "-p", "no:cacheprovider"),
    *(f"-Wdefault::{kind}" for kind in ("DeprecationWarning", "FutureWarning", "pytest.PytestWarning")),
]
# These check the harness or text handling, and would tell nothing about a GPU.
_NOT_ABOUT_THE_GPU = [
    f"--ignore=parity_tests/test_{name}.py" for name in ("benchmarks", "gpu_check", "options", "tokenizer")
]


def plan(out: Path, workers: int, *, require_flash_attn: bool = False) -> list[list[Stage]]:
    """Rounds of stages. Tests mostly compile, so they share the GPU; the benchmark has it alone."""
    required = ["--require-gpu", *["--require-flash-attn"] * require_flash_attn]
    suite = ["parity_tests", "-m", "not download", "--grid=cover", *_NOT_ABOUT_THE_GPU, *required]
    parity, kernel = [], []
    for k in range(1, workers + 1):
        shard = [*PYTEST, f"--shard={k}/{workers}"]
        parity.append([*shard, *suite, f"--parity-json={out}/parity-{k}.json"])
        kernel.append([*shard, "tests/core", "-m", "kernel and not download"])
    return [
        [Stage("device", [[*PYTEST, "parity_tests/test_devices.py", "--collect-only", *required]], 40)],
        [Stage("parity", parity, 280), Stage("kernel", kernel, 280)],
        [Stage("benchmark", [[sys.executable, "-m", "benchmarks", "--short", "--out", str(out)]], 130)],
    ]


def run(rounds: Sequence[Sequence[Stage]], out: Path) -> list[Outcome]:
    """The first round is a precondition of the others. After it, one stage's failure stops no other."""
    out.mkdir(parents=True, exist_ok=True)
    earlier = ["parity-*.json", "benchmarks.json", "benchmarks.md", "report.json", "report.md"]
    for pattern in earlier + [f"{stage.name}-*.log" for stages in rounds for stage in stages]:
        for path in out.glob(pattern):
            path.unlink()

    outcomes: list[Outcome] = []
    for stages in rounds:
        if outcomes and outcomes[0].status != "passed":
            outcomes += [Outcome(stage.name, "not run", 0.0, stage.limit) for stage in stages]
            continue
        print("Running", " and ".join(f"{s.name} (at most {s.limit:g} s)" for s in stages), file=sys.stderr)
        outcomes += run_together(stages, out, ROOT)
    return outcomes


def write_report(outcomes: Sequence[Outcome], out: Path) -> bool:
    """Gathers what the stages left into `report.md` and `report.json`, and tells whether all passed."""
    passed = all(outcome.status == "passed" for outcome in outcomes)
    rows = [(o.name, o.status, f"{o.seconds:.0f}", f"{o.limit:g}") for o in outcomes]
    sections = [f"# GPU check: {'passed' if passed else 'FAILED'}"]
    sections.append(table(("Stage", "Result", "Seconds", "Limit"), rows))
    data = {"passed": passed, "stages": [dataclasses.asdict(outcome) for outcome in outcomes]}

    parity = Report()
    for path in sorted(out.glob("parity-*.json")):
        parity.merge(path)
    if parity.cases:
        sections += ["## Parity", parity.markdown()]
        data["parity"] = parity.as_json()
    if (out / "benchmarks.md").exists():
        sections += ["## Benchmark", (out / "benchmarks.md").read_text(encoding="utf-8").strip()]
        data["benchmarks"] = json.loads((out / "benchmarks.json").read_text(encoding="utf-8"))
    for outcome in outcomes:
        if outcome.evidence:
            sections += [f"## {outcome.name} {outcome.status}", f"```\n{outcome.evidence}\n```"]

    (out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    (out / "report.json").write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m parity_tests.gpu_check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "reports/gpu-check", help="for the report and logs"
    )
    parser.add_argument(
        "--require-flash-attn", action="store_true", help="fail without the flash-attn package"
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=min(6, max(1, (os.cpu_count() or 1) // 3)),
        help="processes for each of the two test stages (default here: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.workers < 1:
        parser.error(f"--workers must be at least 1; got {args.workers}")

    out = args.out.expanduser().resolve()
    passed = write_report(run(plan(out, args.workers, require_flash_attn=args.require_flash_attn), out), out)
    print((out / "report.md").read_text(encoding="utf-8"), f"Written to {out / 'report.md'}", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    # A cancelled job must take its stages with it, or they would go on holding the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
