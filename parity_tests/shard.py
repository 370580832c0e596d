"""A pytest plugin that shares tests among processes where pytest-xdist is not installed."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run every Nth test, from the Kth on")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index - 1 :: count]
