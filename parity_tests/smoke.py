"""One launch of each form of the GPU kernels against XLA, by the public API. A CPU interprets them."""

import argparse
import faulthandler
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks.text import spell_line
from jax_kv.cli import launches

# Seconds that a compiled launch may take before it counts as hung.
PATIENCE = {"pallas": 15, "pallas_interpret": 150}


def judge(launch: launches.Launch, kernel: str, record: Callable[[str], None]) -> tuple[str, str]:
    """Whether the kernel's output and cache are XLA's, and by how much they differ or what went wrong."""
    try:
        record("compiling")
        expected = launch.prepare("xla")()
        program = launch.prepare(kernel)
        record("running")
        # Only a thread outside Python can end a process that waits inside the driver. Its exit status is 1.
        faulthandler.dump_traceback_later(PATIENCE[kernel], exit=True, file=sys.__stderr__)
        try:
            results = program()
        finally:
            faulthandler.cancel_dump_traceback_later()
        error = launches.measure_error(results, expected)
    except Exception as error:
        traceback.print_exc()
        return "wrong", f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return "right" if error <= launches.TOLERANCE else "wrong", launches.describe_error(error)


def _record(path: Path | None, name: str, state: str, **more: object) -> None:
    if path:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"launch": name, "state": state, **more}) + "\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m parity_tests.smoke", description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only launches with this in their name")
    parser.add_argument("--require-gpu", action="store_true", help="fail rather than interpret")
    parser.add_argument("--results", type=Path, help="a file that gets a line of JSON at each launch's steps")
    options = parser.parse_args(argv)
    if not (names := [name for name in launches.LAUNCHES if options.match in name]):
        parser.error(f"no launch has {options.match!r} in its name: {list(launches.LAUNCHES)}")
    on_gpu = jax.default_backend() == "gpu"
    if options.require_gpu and not on_gpu:
        print("--require-gpu: the run would take place on the CPU. See docs/parity.md.")
        return 1

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in names:
        _record(options.results, name, "not run")
    failures = 0
    for name in names:
        print(f"{name}: ", end="", flush=True)  # Printed first, so that the log names a launch that hangs.
        record = functools.partial(_record, options.results, name)
        start = time.monotonic()
        state, detail = judge(launches.LAUNCHES[name], "pallas" if on_gpu else "pallas_interpret", record)
        seconds = time.monotonic() - start
        record(state, detail=detail, seconds=seconds)
        print(f"{state}, {spell_line(detail)}, {seconds:.1f} s", flush=True)
        failures += state != "right"
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
