"""A pytest plugin that keeps only the cases that `JAX_KV_EMULATED_CARD` moves to the emulator.

usage: JAX_KV_EMULATED_CARD=h100 pytest -p tests.kernel.oracle_cases tests/core [--part 0/3]
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="N/M runs the N-th of M parts, counting from 0.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("part").split("/"))
    cases = [item for item in items if hasattr(item, "callspec")]
    emulated = [item for item in cases if item.callspec.params.get("implementation") == "kernel"]
    # Neighbours stay together, because they share programs.
    items[:] = emulated[len(emulated) * part // parts : len(emulated) * (part + 1) // parts]
