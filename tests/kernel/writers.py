"""Emulates `keep` and `append` under `vmap` and x64, and then plants faults in their PTX.

usage: python -m tests.kernel.writers CARD

It prints, as JSON, what the emulator found for each fault.
"""

import functools
import json
import re
import sys

import jax
import numpy as np

from jax_kv.cache.cache import state_of
from tests import internals, ptxsim
from tests.core.helpers import poisoned, tokens
from tests.kernel.threads import watching_threads

WAIT = r"griddepcontrol\.wait;"
# For each fault: the kernel, a pattern in its PTX, and what replaces that.
FAULTS = {
    **{f"{name} starts early": (name, WAIT, "") for name in ("unshare", "move", "write")},
    "no barrier after a grant": ("unshare", r"bar\.warp\.sync[^;]*;", ""),
}


def keep_and_append(implementation, cache, marks, key, value):
    def run(marks):
        after = cache.keep(marks).append(key, value, layer=1)
        return after.read(0), after.read(1), after.overflowed, state_of(after).metadata

    with internals.writing_with(implementation):
        return jax.vmap(run)(marks)


def make_arguments():
    """Four forks, whose layers differ in length. There are copies for all of them only if few tokens move."""
    rng = np.random.default_rng(0)
    cache = poisoned(1, page_size=16, num_pages=7, num_layers=2, quantize="int8")
    for layer, count in enumerate([30, 27]):
        cache = cache.append(*tokens(rng, 1, count, 1, 1, 32, quantize="int8")[1:], layer=layer)
    marks = np.arange(14) != np.array([[0, 1, 2, 5], [8, 9, 10, 11]])[..., None]
    return cache.take([0] * 4), marks, *tokens(rng, 4, 2, 1, 1, 32, quantize="int8")[1:]


def edit(kernel, pattern, replacement, ptx):
    return re.sub(pattern, replacement, ptx) if f".entry jax_kv_{kernel}" in ptx else ptx


def main(card):
    arguments = make_arguments()
    expected = jax.jit(functools.partial(keep_and_append, "xla"))(*arguments)
    assert expected[2].any(1).tolist() == [True, False]
    emulated = ptxsim.emulate(functools.partial(keep_and_append, "pallas"), card, multiprocessors=1)
    findings = {}
    with jax.enable_x64(), watching_threads():
        jax.tree.map(np.testing.assert_array_equal, emulated(*arguments), expected)
        for name, fault in FAULTS.items():
            emulated.edit = functools.partial(edit, *fault)
            try:
                emulated(*arguments)
            except ptxsim.Fault as error:
                findings[name] = str(error)
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
