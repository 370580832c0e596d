"""The decode races as plots against the rows' live length."""

import itertools
import pathlib
from collections.abc import Callable, Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.race import MEMORY, OURS, Race
from benchmarks.report import machine


def write(folder: pathlib.Path, races: Iterable[Race]) -> None:
    """Writes `decode.png` and `bandwidth.png`, from the races that set `live_tokens`."""
    plotted = [race for race in races if race.live_tokens and race.live_bytes]
    plotted.sort(key=lambda race: race.live_tokens)
    if not plotted:
        return
    times = _lines(plotted, lambda race, name: 1e3 * race.seconds[name])
    times.set(ylabel="ms a step (lower is better)", yscale="log")
    times.yaxis.set_major_formatter("{x:g}")
    for race in plotted:
        _mark_speedup(times, race)
    shares = _lines(plotted, lambda race, name: 100 * race.share(name))
    shares.set(ylabel="Share of bandwidth (%)")
    for axes, name in ((times, "decode.png"), (shares, "bandwidth.png")):
        axes.minorticks_off()
        axes.figure.savefig(folder / name, dpi=100)


def _lines(races: list[Race], height: Callable[[Race, str], float]) -> Axes:
    """A new figure with a line for each contestant."""
    figure = Figure(figsize=(8.4, 2.8), layout="constrained")
    axes = figure.subplots()
    styles = {OURS: {"linewidth": 3, "fillstyle": "full"}, MEMORY: {"color": "grey", "linestyle": ":"}}
    for name, marker in zip(races[0].seconds, itertools.cycle("osDx^v<>")):  # Some lines coincide.
        points = [(race.live_tokens, height(race, name)) for race in races if name in race.seconds]
        style = {"marker": "" if name == MEMORY else marker, "fillstyle": "none"} | styles.get(name, {})
        axes.semilogx(*zip(*points, strict=True), label=name, **style)
    lengths = [race.live_tokens for race in races]
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set(xlabel="Live tokens in each row", xlim=(lengths[0] / 1.2, lengths[-1] * 1.9))
    axes.set_title(f"Decode attention on {machine()['device']}", fontsize=10, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return axes


def _mark_speedup(axes: Axes, race: Race) -> None:
    """An arrow down to jax_kv, from the fastest of the contestants that the race highlights."""
    rivals = [race.seconds[name] for name in race.highlighted if name in race.seconds]
    if not rivals or OURS not in race.seconds:
        return
    x, ours, theirs = race.live_tokens, 1e3 * race.seconds[OURS], 1e3 * min(rivals)
    axes.annotate("", (x, ours), (x, theirs), arrowprops={"arrowstyle": "->", "linewidth": 1.5})
    two_digits = float(f"{theirs / ours:.2g}")
    axes.text(
        1.08 * x,
        (ours * theirs) ** 0.5,
        f"{two_digits:g}\N{MULTIPLICATION SIGN}",
        fontsize=14,
        fontweight="bold",
        verticalalignment="center",
    )
