"""Runs commands under a time limit. Each gets a process, since only a kill ends a hung GPU kernel."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# Seconds to wait after SIGINT, for a command to write its results, and again after SIGKILL.
GRACE = 3.0


@dataclass(frozen=True)
class Stage:
    """A stage's commands run side by side, and all must succeed within `limit` seconds."""

    name: str
    commands: Sequence[Sequence[str]]
    limit: float
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to `os.environ`.


@dataclass(frozen=True)
class Outcome:
    """`evidence` is the end of the log of each command that failed or hung."""

    name: str
    status: Literal["passed", "failed", "timed out", "interrupted", "not run"]
    seconds: float
    limit: float
    evidence: str = ""
    exit_statuses: Sequence[int | None] = ()  # Of each command. None if it was still running at the limit.


class _Job:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path, cwd: Path) -> None:
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def evidence(self) -> str:
        code = self.process.poll()
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        state = "still running at the limit" if code is None else f"exit status {code}"
        return "\n".join([f"{self.log.name}, {state}:", *lines[-30:]])


def _stop(jobs: Sequence[_Job]) -> None:
    """Ends the jobs, and whatever they started."""
    for number in (signal.SIGINT, signal.SIGKILL):
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.process.pid, number)
        deadline = time.monotonic() + GRACE
        while time.monotonic() < deadline and any(job.process.poll() is None for job in jobs):
            time.sleep(0.05)


def run_together(stages: Sequence[Stage], logs: Path, cwd: Path) -> list[Outcome]:
    """Runs the stages at the same time. Command `i` of a stage writes to `logs/<name>-<i>.log`."""
    start = time.monotonic()
    running: dict[str, list[_Job]] = {}
    outcomes: dict[str, Outcome] = {}
    try:
        for stage in stages:
            for i, command in enumerate(stage.commands, 1):
                job = _Job(command, stage.environment, logs / f"{stage.name}-{i}.log", cwd)
                running.setdefault(stage.name, []).append(job)
        while running:
            time.sleep(0.05)
            for stage in (stage for stage in stages if stage.name in running):
                jobs, seconds = running[stage.name], time.monotonic() - start
                codes = [job.process.poll() for job in jobs]
                if None in codes and seconds < stage.limit:
                    continue
                evidence = "\n\n".join(job.evidence() for job in jobs if job.process.returncode != 0)
                status = "failed" if any(codes) else "timed out" if None in codes else "passed"
                outcomes[stage.name] = Outcome(stage.name, status, seconds, stage.limit, evidence, codes)
                _stop(jobs)
                del running[stage.name]
    finally:
        _stop([job for jobs in running.values() for job in jobs])
    return [outcomes[stage.name] for stage in stages]
