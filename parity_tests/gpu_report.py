"""Gathers what the GPU check's stages have left in their folder into one report, and one archive."""

import dataclasses
import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from parity_tests.report import Report, table
from parity_tests.stages import Outcome

TEST_STAGES = "parity", "kernel"
BENCHMARK_STAGES = "headline", "races", "decoder", "sweep"
_MOST_FAILURES = 20


def files(out: Path, stages: Sequence[str]) -> list[Path]:
    """The check's own files. The folder may hold others, which are neither removed nor archived."""
    names = {*stages, "smoke", *TEST_STAGES, *BENCHMARK_STAGES}
    patterns = [f"{name}-[0-9]*.{suffix}" for name in names for suffix in ("log", "json", "jsonl", "txt")]
    patterns += ["report.md", "report.json", *(f"{name}/benchmarks.*" for name in BENCHMARK_STAGES)]
    return sorted(path for pattern in patterns for path in out.glob(pattern))


def _lines(out: Path, pattern: str) -> list[str]:
    return [line for path in sorted(out.glob(pattern)) for line in path.read_text("utf-8").splitlines()]


def smoke_results(out: Path) -> list[dict]:
    return [json.loads(line) for line in _lines(out, "smoke-*.jsonl")]


def write(outcomes: Sequence[Outcome], out: Path, archive: Path) -> bool:
    """Writes `report.md`, `report.json` and the archive, and tells whether every stage passed."""
    passed = all(outcome.status == "passed" for outcome in outcomes)
    rows = [(o.name, o.status, f"{o.seconds:.0f}", f"{o.limit:.0f}") for o in outcomes]
    sections = [f"# GPU check: {'passed' if passed else 'FAILED'}"]
    sections.append(table(("Stage", "Result", "Seconds", "Limit"), rows))
    data = {"passed": passed, "stages": [dataclasses.asdict(outcome) for outcome in outcomes]}

    if launches := smoke_results(out):
        rows = [(each["launch"], "right" if each["right"] else "WRONG", each["detail"]) for each in launches]
        sections += ["## Smoke", table(("Launch", "Result", "Against XLA"), rows)]
        data["smoke"] = launches
    for name in TEST_STAGES:
        tests = Report()
        for path in sorted(out.glob(f"{name}-*.json")):
            tests.merge(path)
        if tests.outcomes:
            log = _lines(out, f"{name}-*.txt")
            failed = [line.removeprefix("FAILED ") for line in log if line.startswith("FAILED ")]
            text = tests.markdown().strip() if tests.cases else tests.counts()
            sections += [f"## {name.title()}", text]
            sections += ["\n".join(f"- Failed: `{test}`" for test in failed[:_MOST_FAILURES])] * bool(failed)
            data[name] = tests.as_json() | {"failed": failed}
    for name in BENCHMARK_STAGES:
        if (text := out / name / "benchmarks.md").exists():
            sections.append(text.read_text("utf-8").strip().replace("Benchmarks", name.title(), 1))
            data[name] = json.loads(text.with_suffix(".json").read_text("utf-8"))
    for outcome in outcomes:
        if outcome.evidence:
            sections += [f"## {outcome.name} {outcome.status}", f"```\n{outcome.evidence}\n```"]

    (out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    (out / "report.json").write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(partial := archive.with_suffix(".partial"), "w:gz") as tar:
        for path in files(out, [outcome.name for outcome in outcomes]):
            tar.add(path, Path("gpu-check", path.relative_to(out)))
    partial.replace(archive)
    return passed
