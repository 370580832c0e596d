"""Races as Markdown and JSON."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import pathlib
import platform
import re

import jax

from benchmarks.race import Race, Results
from benchmarks.text import escape


@functools.cache
def machine() -> dict[str, str]:
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        device = f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"
    peers = "flash-attn", "flash-attn-3", "flashinfer-python", "flash-mla"
    names = "jax", "flax", "torch", "transformers", *peers
    return {
        "device": device,
        **{name: found.version for name in names for found in importlib.metadata.distributions(name=name)},
    }


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(map(escape, cells))} |"


def _cpu_table(race: Race) -> list[str]:
    lines = ["| Contestant | ms | Share of bandwidth |", "|---|---:|---:|"]
    for name, seconds in race.seconds.items():
        share = f"{race.share(name):.0%}" if race.live_bytes else ""
        lines.append(_row([name, f"{1e3 * seconds:.4g}", share]))
    return lines


def _gpu_table(race: Race) -> list[str]:
    rate = "TFLOP/s" if race.flops else "Share of bandwidth"
    lines = [f"| Contestant | Appends | Wall µs | {rate} | Device µs | Launches | CUDA graph |"]
    lines.append("|---|---|---:|---:|---:|---:|---|")
    for name, seconds in race.seconds.items():
        cells = [name, {True: "yes", False: "no", None: ""}[race.appends.get(name)], f"{1e6 * seconds:.1f}"]
        share = f"{race.share(name):.0%}" if race.live_bytes else ""
        cells.append(f"{race.flops / seconds / 1e12:.0f}" if race.flops else share)
        seen = race.device.get(name)
        cells += [f"{1e6 * seen.seconds:.1f}", f"{seen.launches:.3g}", seen.cuda_graph] if seen else [""] * 3
        lines.append(_row(cells))
    return lines


def _verdict_line(verdict: dict) -> str:
    ratio = f"{verdict['numerator']} / {verdict['denominator']} = {verdict['ratio']:.2f}"
    lower, upper = verdict["at_least"], verdict["at_most"]
    bound = f"at least {lower}" if upper is None else f"at most {upper}"
    outcome = "at the bandwidth" if verdict["by_bandwidth"] else "yes" if verdict["holds"] else "NO"
    return f"- {escape(ratio)} ({bound}: {outcome})"


def markdown(race: Race) -> str:
    lines = [f"### {escape(race.title)}", "", *(_gpu_table if race.appends else _cpu_table)(race), ""]
    lines += map(_verdict_line, race.verdicts())
    lines += [f"- {escape(name)} did not run: {escape(reason)}" for name, reason in race.absent.items()]
    lines += [f"- {escape(note)}" for note in race.notes]
    return "\n".join(lines) + "\n"


def _replace(path: pathlib.Path, text: str) -> None:
    """Writes atomically, so that a process that is killed meanwhile leaves the earlier file whole."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write(folder: pathlib.Path, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    about, races = machine(), results.races.values()
    data = [{**dataclasses.asdict(race), "bounds": race.verdicts()} for race in races]
    whole = {"machine": about, "races": data, "perplexity": results.perplexities, "notes": results.notes}
    _replace(folder / "benchmarks.json", json.dumps(whole, indent=1))
    parts = [
        "## Benchmarks\n",
        escape(", ".join(f"{name}: {value}" for name, value in about.items())) + "\n",
        *(f"{escape(note)}\n" for note in results.notes),
        *map(markdown, races),
    ]
    for title, values in results.perplexities.items():
        lines = [f"- {escape(name)}: {value:.4f}" for name, value in values.items()]
        parts += [f"### {escape(title)}\n", *lines, ""]
    _replace(folder / "benchmarks.md", "\n".join(parts) + "\n")
