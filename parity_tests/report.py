"""The table that ends a parity run, and its JSON. This module needs only the standard library."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.text import escape, table


class Comparison(NamedTuple):
    """One case's result. A share is the worst error divided by its bound, so at most 1 passes."""

    level: str
    provider: str
    backend: str
    share: float
    provider_share: float


@dataclass
class Report:
    environment: dict[str, str] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)
    cases: list[tuple[str, Comparison]] = field(default_factory=list)
    # For `--function`: the options that each function has no parameter for, and its reasons for declining.
    functions: dict[str, list[str]] = field(default_factory=dict)
    declined: Counter[tuple[str, str]] = field(default_factory=Counter)

    def summary(self) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for _, case in self.cases:
            groups[case.level, case.provider, case.backend].append(case)
        return [
            {
                "level": level,
                "provider": provider,
                "backend": backend,
                "cases": len(cases),
                "beyond_bound": sum(max(case.share, case.provider_share) > 1 for case in cases),
                "share": max(case.share for case in cases),
                "provider_share": max(case.provider_share for case in cases),
            }
            for (level, provider, backend), cases in sorted(groups.items())
        ]

    def markdown(self) -> str:
        column, side = ("Function", "Function") if self.functions else ("Back end", "jax_kv")
        header = ("Level", "Provider", column, "Cases", "Failed", f"{side} / bound", "Provider / bound")
        rows = [[f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in self.summary()]
        environment = ", ".join(f"{name} {value}" for name, value in self.environment.items())
        gaps = "\n".join(f"- {escape(gap)}" for gap in self._gaps())
        return "\n\n".join(filter(None, [escape(environment), table(header, rows), gaps, self.counts()]))

    def unchecked(self) -> list[str]:
        """The functions that declined every case."""
        return sorted({name for name, _ in self.declined} - {case.backend for _, case in self.cases})

    def _gaps(self) -> Iterator[str]:
        for name, missing in self.functions.items():
            if missing:
                yield f"Not checked, since {name} has no such parameter: {', '.join(missing)}"
        for (name, reason), count in self.declined.items():
            yield f"Not checked, since {name} declined {count} of its cases: {reason}"
        for name in self.unchecked():
            yield f"FAILED: {name} declined every case"

    def counts(self) -> str:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(self.outcomes.items()))
        return f"Tests: {outcomes}."

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, so an unbounded error is null."""

        def finite(row: dict[str, Any]) -> dict[str, Any]:
            return {key: None if value == math.inf else value for key, value in row.items()}

        return {
            "environment": self.environment,
            "outcomes": dict(self.outcomes),
            "functions": {
                name: {
                    "missing": missing,
                    "declined": {why: count for (each, why), count in self.declined.items() if each == name},
                }
                for name, missing in self.functions.items()
            },
            "summary": [finite(row) for row in self.summary()],
            "cases": [finite({"test": test, **case._asdict()}) for test, case in self.cases],
        }

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.as_json(), indent=1, allow_nan=False) + "\n", encoding="utf-8")

    def record(self, report) -> None:
        """Takes in one phase of a test, as pytest reports it."""
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        if report.when == "teardown":
            found = [Comparison(*value) for name, value in report.user_properties if name == "parity"]
            self.cases.extend((report.nodeid, case) for case in found)
            self.declined.update(tuple(value) for name, value in report.user_properties if name == "declined")

    def merge(self, path: Path) -> None:
        """Adds what another process wrote."""
        other = json.loads(path.read_text(encoding="utf-8"))
        self.environment |= other["environment"]
        self.outcomes.update(other["outcomes"])
        for row in other["cases"]:
            case = Comparison(*(math.inf if row[name] is None else row[name] for name in Comparison._fields))
            self.cases.append((row["test"], case))
