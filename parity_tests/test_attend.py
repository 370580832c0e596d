"""`jax_kv.attend` with every argument, on plain, ring, paged and quantised caches."""

import pytest
import torch

from parity_tests.harness.attend import AttendCase, check_attend
from parity_tests.harness.grid import brief, on_every_backend, spread

AXES = {
    "kind": [
        {"layer": 2},
        {"ring": 24},  # Shorter than a chunk.
        {"page_size": 16},
        {"quantize": "fp8", "page_size": 64},
        {"quantize": "int8", "ring": 70},
    ],
    "heads": [(6, 6), (6, 3), (6, 1)],
    "head_dim": [64, 80, 96, 128, 256],
    "dtype": [torch.float16, torch.bfloat16],
    "padding": ["left", "right", "anywhere"],
    "scale": [None, None, 0.2],
    "window": [None, None, 19],
    "softcap": [None, None, None, 2.0],
    "extra": [None, None, "alibi_heads", "alibi_rows", "sinks"],
    "short_chunk": [True, False, False],
}


def grid(axes, **options):
    return [AttendCase(**values.pop("kind"), **values) for values in spread(axes, **options)]


COVER = [*grid(AXES), AttendCase(dtype=torch.float32, head_dim=59, padding="anywhere", short_chunk=False)]
KERNEL = [brief(case) for case in grid(AXES, seed=1)]
EVERY_KIND = [*AXES["kind"], {}, {"quantize": "int8"}, {"quantize": "fp8"}]
FULL = grid(AXES | {"kind": EVERY_KIND}, crossed=("kind", "head_dim"), seed=2)


@pytest.mark.parametrize(
    ("case", "implementation"),
    on_every_backend(COVER, KERNEL, FULL, quick_on_cpu=2, every_instruction_set=True),
)
def test_attend(judge, case, implementation):
    check_attend(judge, case, implementation)
