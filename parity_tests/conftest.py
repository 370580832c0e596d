"""The suite's options, its `judge` fixture and its closing table.

torch and JAX are imported only when needed, so that running other tests does not start them.
"""

from pathlib import Path

import pytest

from parity_tests import NOT_ABOUT_THE_GPU
from parity_tests.report import Report

FLASH_ATTN = "flash-attn-3", "flash-attn"
FUNCTION_GRIDS = "test_flash_function.py", "test_varlen_function.py"


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):  # A GPU machine may lack it, and unknown settings are fatal.
        for setting in ("timeout", "timeout_method"):
            parser.addini(setting, "has no effect without pytest-timeout")
    add = parser.getgroup("parity", "parity with PyTorch").addoption
    add("--require-gpu", action="store_true", help="fail unless both frameworks run on a GPU")
    add("--require-flash-attn", action="store_true", help="fail unless flash-attn 2 or 3 is the provider")
    add("--provider", choices=[*FLASH_ATTN, "torch", "maths"], help="default: the first of these that runs")
    add(
        "--function",
        action="append",
        metavar="MODULE:NAME",
        help="check this JAX function, which has one of flash-attn's signatures, instead of jax_kv",
    )
    add("--grid", choices=["cover", "full"], help="default: full on a GPU, cover on a CPU")
    add("--parity-json", type=Path, default=Path("reports/parity.json"), help="default: %(default)s")


def pytest_configure(config):
    config.addinivalue_line("markers", "full_grid: a parity case that only --grid=full runs")
    config.addinivalue_line("markers", "function_grid(level, cover, full): a test that only --function runs")
    config.pluginmanager.register(table := ClosingTable(config))
    if config.getoption("function"):
        from parity_tests.functions import FunctionRun

        config.pluginmanager.register(FunctionRun(config, table.report))


def is_strict(config):
    return config.getoption("require_gpu") or config.getoption("require_flash_attn")


def chosen_provider(config):
    from parity_tests.harness.devices import device
    from torch_ref import best_provider, get_provider

    name = config.getoption("provider")
    required = config.getoption("require_flash_attn")
    if required and name not in (None, *FLASH_ATTN):
        raise pytest.UsageError(f"--require-flash-attn contradicts --provider={name}.")
    provider = get_provider(name, device()) if name else best_provider(device())
    if required and provider.name not in FLASH_ATTN:
        raise pytest.UsageError(
            f"--require-flash-attn: the provider would be {provider.name}, on {device()}. "
            "It needs flash-attn 2 on an Ampere or newer GPU, or flash-attn 3 on a Hopper."
        )
    return provider


def pytest_sessionstart(session):
    config = session.config
    if not (is_strict(config) or config.getoption("provider")):
        return
    from parity_tests.harness.devices import DeviceError, device
    from torch_ref import ProviderLacksError

    try:
        if config.getoption("require_gpu") and device() != "cuda":
            raise DeviceError("--require-gpu: the run would take place on the CPU. See docs/parity.md.")
        chosen_provider(config)
    except (DeviceError, ProviderLacksError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_ignore_collect(collection_path, config):
    """A required run fails on a skip, and some of these files skip on a GPU or need development packages."""
    if is_strict(config) and collection_path.name in NOT_ABOUT_THE_GPU:
        return True
    if config.getoption("function") and collection_path.name not in FUNCTION_GRIDS:
        return True  # The other files need transformers and matplotlib, which this run does not.
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("function"):
        items[:] = [item for item in items if not item.get_closest_marker("function_grid")]
    cover = [item for item in items if not item.get_closest_marker("full_grid")]
    if len(cover) < len(items):
        from parity_tests.harness.devices import device

        if (config.getoption("grid") or ("full" if device() == "cuda" else "cover")) == "cover":
            items[:] = cover


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and is_strict(item.config):
        report.outcome, report.longrepr = "failed", f"A required run may skip nothing: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def provider(pytestconfig):
    return chosen_provider(pytestconfig)


@pytest.fixture
def judge(request, provider):
    """The judge's figures travel on the test's report, so they reach the closing table from any process."""
    import torch

    from parity_tests.harness.judge import Judge

    judge = Judge(provider)
    yield judge
    torch.cuda.empty_cache()  # JAX cannot use the GPU memory that torch's allocator has cached.
    request.node.user_properties.extend(("parity", list(case)) for case in judge.cases)


class ClosingTable:
    """A pytest plugin that gathers every comparison, and prints and saves the table when the run ends."""

    def __init__(self, config):
        self.config = config
        self.report = Report()

    def pytest_runtest_logreport(self, report):
        self.report.record(report)

    def pytest_terminal_summary(self, terminalreporter):
        if not (self.report.cases or self.report.declined):
            return
        from parity_tests.harness.devices import describe

        provider, path = chosen_provider(self.config), self.config.getoption("parity_json")
        self.report.environment = describe() | {"provider": f"{provider.name} {provider.version}"}
        self.report.write(path)
        terminalreporter.section("parity")
        terminalreporter.line(f"{self.report.markdown()}\nWritten to {path}")
