"""What the main loops cost, in warp instructions issued. usage: python -m tests.ptxsim.count CARD

Each figure is the difference between two lengths, so set-up and merging cancel. It counts PTX, which ptxas
goes on to fuse and expand, and it is not a time.
"""

import dataclasses
import sys

import numpy as np

from .trial import Case, Trial

_SHORT, _LONG = 256, 768
_MODEL = Case((0,), heads=32, kv_heads=8, head_dim=128, capacity=1000)
_TOKENS = 128
# For each workload, its case and its units of work for every 64 keys.
_WORKLOADS = {
    "bf16 decode, 64 keys of a KV head": (_MODEL, _MODEL.kv_heads),
    "int8 decode, 64 keys of a KV head": (dataclasses.replace(_MODEL, quantize="int8"), _MODEL.kv_heads),
    "prefill, 64 queries x 64 keys": (dataclasses.replace(_MODEL, new=_TOKENS), _TOKENS * _MODEL.heads // 64),
}


def totals(case: Case, card: str) -> np.ndarray:
    """The warp instructions and the global bytes loaded, of a call that gave the right result."""
    trial = Trial(case, card)
    verdict = trial.judge()
    if verdict.status != "ok":
        sys.exit(f"{verdict.status}: {verdict.detail}")
    return np.sum([(launch.warp_instructions, launch.loaded_bytes) for launch in trial.function.launches], 0)


def main(card: str) -> None:
    figures = []
    for name, (case, units) in _WORKLOADS.items():
        short, long = (totals(dataclasses.replace(case, past=(n,)), card) for n in (_SHORT, _LONG))
        instructions, loaded = (long - short) / (units * (_LONG - _SHORT) / 64)
        print(f"{name}: {instructions:,.0f} warp instructions, {loaded:,.0f} bytes loaded", flush=True)
        figures.append(f"{instructions:.0f}")
    print(f"{card}: bf16 decode {figures[0]}, int8 decode {figures[1]}, prefill {figures[2]}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
