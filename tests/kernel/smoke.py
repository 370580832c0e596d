"""The launches of `jax-kv doctor` and of the GPU check's smoke stage, as the PTX that a whole card gets.

usage: python -m tests.kernel.smoke CARD [WORD ...]

With words, only the launches whose names hold one of them run. It prints each launch's kernels, as JSON.
"""

import functools
import json
import re
import sys

from jax_kv.cli import launches
from tests import ptxsim


def main(card, *words):
    report = {}
    for name, launch in launches.LAUNCHES.items():
        if words and not any(word in name for word in words):
            continue
        emulated = ptxsim.emulate(functools.partial(launch.call, "pallas"), card)
        error = launches.measure_error(emulated(*launch.make_inputs()), launch.prepare("xla")())
        assert error <= launches.TOLERANCE, f"{name}: {launches.describe_error(error)}"
        ptx = "".join(each.ptx for each in emulated.launches)
        report[name] = {
            "error": error,
            "kernels": [re.match(r"jax_kv_([a-z]+)", each.name)[1] for each in emulated.launches],
            "uses": [word for word in ("griddepcontrol", "mma.sync", "wgmma") if word in ptx],
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
