"""The suite as its users run it: the closing table, the JSON, and the flags that forbid falling back."""

import json
import os
import re
import subprocess
import sys
import tomllib
import types

import pytest

from parity_tests import conftest
from parity_tests.harness import devices

SAMPLE = """
import pytest, torch

def compare(judge, error):
    theirs = lambda provider, dtype: {"out": torch.ones(2, dtype=dtype)}
    judge.compare("sample", "xla", torch.float32, lambda: {"out": torch.ones(2).double() + error}, theirs)

def test_near(judge):
    compare(judge, 0.5e-5)

def test_far(judge):
    compare(judge, 2e-5)
"""


@pytest.mark.exhaustive
def test_the_run_ends_with_a_table_and_json_that_count_failures_too(tmp_path, pytestconfig):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "parity_tests.conftest"],
        cwd=tmp_path,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(pytestconfig.rootpath)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert "jax_kv: the error in 'out' is 2 times its bound" in result.stdout
    assert "|sample|maths|xla|2|1|2.00|0.00|" in result.stdout.replace(" ", "")
    report = json.loads((tmp_path / "reports/parity.json").read_text())
    assert report["environment"].keys() == {"device", "python", "jax", "flax", "torch", "provider"}
    assert report["outcomes"] == {"passed": 1, "failed": 1}
    assert [case["share"] for case in report["cases"]] == pytest.approx([0.5, 2])


class Options(dict):
    """Stands for pytest's session, item and config, as far as the hooks use them."""

    getoption = dict.get
    config = property(lambda self: self)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(require_gpu=True), "would take place on the CPU"),
        (Options(require_flash_attn=True), "the provider would be maths, on cpu"),
        (Options(require_flash_attn=True, provider="flash-attn-3"), "a Hopper such as the H100"),
        (Options(provider="torch"), "torch provider lacks a kernel for cpu"),
        (Options(require_flash_attn=True, provider="maths"), "contradicts"),
    ],
)
def test_a_requirement_that_is_not_met_stops_the_run(monkeypatch, options, message):
    monkeypatch.setattr(devices, "device", lambda: "cpu")
    with pytest.raises(pytest.UsageError, match=message):
        conftest.pytest_sessionstart(options)


@pytest.mark.parametrize("flag", ["require_gpu", "require_flash_attn"])
def test_a_required_run_leaves_out_the_files_that_skip_on_a_gpu(pytestconfig, flag):
    files = (pytestconfig.rootpath / "parity_tests").glob("test_*.py")
    skipping = [file for file in files if re.search(r"mark\.skip", file.read_text(encoding="utf-8"))]
    assert skipping
    for file in skipping:
        assert conftest.pytest_ignore_collect(file, Options({flag: True}))
        assert not conftest.pytest_ignore_collect(file, Options())


def test_pytest_timeouts_settings_are_known_without_the_plugin(pytestconfig):
    """An unknown setting is a warning, and warnings are errors."""
    known, group = set(), types.SimpleNamespace(addoption=lambda *_, **__: None)
    parser = types.SimpleNamespace(getgroup=lambda *_: group, addini=lambda name, _: known.add(name))
    conftest.pytest_addoption(parser, types.SimpleNamespace(has_plugin=lambda _: False))
    settings = tomllib.loads(pytestconfig.inipath.read_text("utf-8"))["tool"]["pytest"]["ini_options"]
    assert known == {name for name in settings if name.startswith("timeout")}


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        (Options(), "skipped"),
        (Options(require_gpu=True), "failed"),
        (Options(require_flash_attn=True), "failed"),
    ],
)
def test_a_required_run_fails_where_a_test_skips(options, outcome):
    report = pytest.TestReport("test", ("file", 1, "test"), {}, "skipped", "no reason", "setup")
    hook = conftest.pytest_runtest_makereport(options)
    next(hook)
    with pytest.raises(StopIteration):
        hook.send(report)
    assert report.outcome == outcome
