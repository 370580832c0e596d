"""Checks what emulated steps load, and how their work is shared.

usage: python -m tests.kernel.traffic CARD [CHECK ...]
"""

import sys

import numpy as np

from tests.ptxsim.cases import MLA
from tests.ptxsim.trial import Case, Trial


def run(case, card):
    trial = Trial(case, card)
    verdict = trial.judge()
    assert verdict.status == "ok", verdict.detail
    return trial


def find_launch(trial, kernel):
    return next(launch for launch in trial.function.launches if kernel in launch.name)


def find_stored(launch):
    """The operands that are the cache's storage, which may be passed once for keys and once for values."""
    shapes = [operand.shape for operand in launch.operands if len(operand.shape) == 5]
    return [operand for operand in launch.operands if operand.shape == max(shapes, key=np.prod)]


def count_passes(launch):
    """How many times the launch loads each 16-bit number of the cache that it loads at all."""
    stored = find_stored(launch)
    loaded = np.any([operand.loaded for operand in stored], axis=0)
    return sum(operand.loaded_bytes for operand in stored) / (2 * loaded.sum())


def find_partials(launch):
    return next(each for each in launch.operands if each.dtype == "float32" and len(each.shape) == 2)


def check_decode(card):
    past, window = (2500, 300, 70, 0, 40), 2000
    trial = run(Case(past, new=(1, 0, 1, 1, 1), heads=4, kv_heads=1, window=window, multiprocessors=4), card)
    decode, merge = trial.function.launches

    stored = find_stored(decode)
    slots = np.arange(stored[0].shape[3])
    seen = (slots < np.c_[[2500, 0, 70, 0, 40]]) & (slots > np.c_[list(past)] - window)
    loaded = np.any([operand.loaded for operand in stored], axis=0)
    np.testing.assert_array_equal(loaded, np.broadcast_to(seen[:, None, None, :, None], loaded.shape))
    assert count_passes(decode) == 1

    written = find_partials(decode).stored
    np.testing.assert_array_equal(find_partials(merge).loaded, written)
    # The first row has nine tenths of the keys, so it is split over most of the 31 warps that take any.
    assert written[::4, 0].argmin() >= 24

    first = np.asarray(trial.call()[0]).tobytes()
    trial.function.seed += 1  # The blocks run in another order.
    assert np.asarray(trial.call()[0]).tobytes() == first


def check_teams(card):
    """A draft of 16 tokens with a group of 4, and MLA with 64 heads, load each key once."""
    for case in (Case((300, 70), new=16, heads=8, kv_heads=2), Case((300, 70), heads=64, **MLA)):
        assert count_passes(find_launch(run(case, card), "decode")) == 1


def check_splits(card):
    """One tile of queries after many keys, padded or packed, is split, unless a window hides most."""
    for past, new, packed in (((2100,), 17, None), ((9, 2100), (1, 17), 0)):
        case = Case(past, new, heads=2, kv_heads=1, head_dim=32, packed=packed, multiprocessors=4)
        prefill = find_launch(run(case, card), "prefill")
        assert count_passes(prefill) == 1
        assert find_partials(prefill).stored[:, 0].sum() == 4 * 17 * 2
    windowed = Case((2100,), 40, heads=2, kv_heads=1, head_dim=32, window=1000, multiprocessors=4)
    assert not find_partials(find_launch(run(windowed, card), "prefill")).stored.any()


CHECKS = {"decode": check_decode, "teams": check_teams, "splits": check_splits}

if __name__ == "__main__":
    for name in sys.argv[2:] or CHECKS:
        CHECKS[name](sys.argv[1])
