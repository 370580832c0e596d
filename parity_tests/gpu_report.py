"""Gathers what the GPU check's stages have left in their folder into one report, and one archive."""

import dataclasses
import json
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from benchmarks.text import escape, fence, table
from parity_tests.report import Report
from parity_tests.stages import Outcome

Verdict = Literal["passed", "failed", "out of time", "interrupted"]
TEST_STAGES = "parity", "kernel"
BENCHMARK_STAGES = "headline", "races", "decoder", "sweep"
# The stages that repeat smoke's failures, and the switches that each sets.
RETRIES = {
    "retry-dependent-launch-off": {"JAX_KV_DISABLE_DEPENDENT_LAUNCH": "1"},
    "retry-hopper-prefill-off": {"JAX_KV_DISABLE_HOPPER_PREFILL": "1"},
    "retry-both-off": {"JAX_KV_DISABLE_DEPENDENT_LAUNCH": "1", "JAX_KV_DISABLE_HOPPER_PREFILL": "1"},
}
SMOKE_STAGES = "smoke", *RETRIES
SMOKE_FAILURES = "wrong", "hung", "crashed"
_MOST_FAILURES = 20


def files(out: Path, stages: Sequence[str]) -> list[Path]:
    """The check's own files. The folder may hold others, which are neither removed nor archived."""
    names = {*stages, *SMOKE_STAGES, *TEST_STAGES, *BENCHMARK_STAGES}
    patterns = [f"{name}-[0-9]*.{suffix}" for name in names for suffix in ("log", "json", "jsonl", "txt")]
    patterns += ["report.md", "report.json", *(f"{name}/benchmarks.*" for name in BENCHMARK_STAGES)]
    return sorted(path for pattern in patterns for path in out.glob(pattern))


def _lines(out: Path, pattern: str) -> list[str]:
    return [line for path in sorted(out.glob(pattern)) for line in path.read_text("utf-8").splitlines()]


def read_launches(outcome: Outcome, out: Path) -> list[dict]:
    """What became of each launch of a smoke stage. `command` is the index of the command that made it."""
    launches = []
    for nth, status in enumerate(outcome.exit_statuses):
        records = map(json.loads, _lines(out, f"{outcome.name}-{nth + 1}.jsonl"))
        for last in {record["launch"]: record for record in records}.values():
            launch = {"detail": "", "command": nth} | last | _explain_unfinished(last["state"], status)
            launches.append(launch | {"right": launch["state"] == "right"})
    return launches


def _explain_unfinished(state: str, status: int | None) -> dict[str, str]:
    if state not in ("compiling", "running"):
        return {}
    if status is None:
        return {"state": "out of time", "detail": f"still {state} when the stage was stopped"}
    if state == "running" and status == 1:
        return {"state": "hung", "detail": "compiled and launched, but never returned"}
    return {"state": "crashed", "detail": f"exit status {status} while {state}"}


def _read_failed_tests(stage: str, out: Path) -> list[str]:
    log = _lines(out, f"{stage}-*.txt")
    return [line.removeprefix("FAILED ") for line in log if line.startswith("FAILED ")]


def judge(outcome: Outcome, out: Path) -> Outcome:
    """A stage that ran out of time has failed if it had recorded anything wrong by then."""
    if outcome.status != "timed out":
        return outcome
    wrong = [launch["state"] in SMOKE_FAILURES for launch in read_launches(outcome, out)]
    wrong += _read_failed_tests(outcome.name, out)
    for path in out.glob(f"{outcome.name}/benchmarks.json"):
        wrong += [race["failed"] for race in json.loads(path.read_text("utf-8"))["races"]]
    return dataclasses.replace(outcome, status="failed") if any(wrong) else outcome


def find_cure(outcomes: Iterable[Outcome]) -> dict[str, str]:
    """The fewest switches with which smoke's failures went away. Empty if none did."""
    passed = {outcome.name for outcome in outcomes if outcome.status == "passed"}
    return next((switches for name, switches in RETRIES.items() if name in passed), {})


def _decide(outcomes: Sequence[Outcome]) -> Verdict:
    statuses = {outcome.status for outcome in outcomes}
    if "failed" in statuses:
        return "failed"
    if "interrupted" in statuses:
        return "interrupted"
    return "passed" if statuses == {"passed"} else "out of time"


def write(outcomes: Sequence[Outcome], out: Path, archive: Path) -> Verdict:
    """Writes `report.md`, `report.json` and the archive."""
    verdict, cure = _decide(outcomes), find_cure(outcomes)
    sections = [f"# GPU check: {verdict if verdict == 'passed' else verdict.upper()}"]
    if verdict == "out of time":
        sections.append("Nothing that finished was wrong. Raise `--seconds`, or choose fewer `--stages`.")
    if cure:
        switches = " ".join(f"{name}={value}" for name, value in cure.items())
        sections.append(f"Smoke's failures went away with `{switches}`. The later stages run with that.")
    rows = [(o.name, o.status, f"{o.seconds:.0f}", f"{o.limit:.0f}") for o in outcomes]
    sections.append(table(("Stage", "Result", "Seconds", "Limit"), rows))
    data = {"passed": verdict == "passed", "verdict": verdict, "switches": cure}
    data["stages"] = [dataclasses.asdict(outcome) for outcome in outcomes]

    for outcome in outcomes:
        if launches := read_launches(outcome, out):
            rows = [(each["launch"], _emphasise(each["state"]), each["detail"]) for each in launches]
            sections += [f"## {outcome.name.capitalize()}", table(("Launch", "Result", "Against XLA"), rows)]
            data[outcome.name] = launches
    for name in TEST_STAGES:
        tests = Report()
        for path in sorted(out.glob(f"{name}-*.json")):
            tests.merge(path)
        if tests.outcomes:
            failed = _read_failed_tests(name, out)
            text = tests.markdown().strip() if tests.cases else tests.counts()
            sections += [f"## {name.title()}", text]
            if failed:
                sections.append("\n".join(f"- Failed: {escape(test)}" for test in failed[:_MOST_FAILURES]))
            data[name] = tests.as_json() | {"failed": failed}
    for name in BENCHMARK_STAGES:
        if (text := out / name / "benchmarks.md").exists():
            sections.append(text.read_text("utf-8").strip().replace("Benchmarks", name.title(), 1))
            data[name] = json.loads(text.with_suffix(".json").read_text("utf-8"))
    for outcome in outcomes:
        if outcome.evidence:
            sections += [f"## {outcome.name} {outcome.status}", fence(outcome.evidence)]

    (out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    (out / "report.json").write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(partial := archive.with_suffix(".partial"), "w:gz") as tar:
        for path in files(out, [outcome.name for outcome in outcomes]):
            tar.add(path, Path("gpu-check", path.relative_to(out)))
    partial.replace(archive)
    return verdict


def _emphasise(state: str) -> str:
    return state.upper() if state in SMOKE_FAILURES else state
