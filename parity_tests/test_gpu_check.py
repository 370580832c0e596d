"""The GPU check's stage runner and report, with small commands standing in for the stages."""

import fcntl
import json
import math
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from parity_tests import gpu_check, stages
from parity_tests.report import Case, Report
from parity_tests.stages import Stage


def python(code):
    return [sys.executable, "-S", "-c", code]


def check(rounds, out):
    passed = gpu_check.write_report(gpu_check.run(rounds, out), out)
    data = json.loads((out / "report.json").read_text())
    assert data["passed"] == passed
    return data, (out / "report.md").read_text()


def statuses(data):
    return {stage["name"]: stage["status"] for stage in data["stages"]}


def test_one_report_gathers_every_shard_and_the_benchmark(tmp_path):
    made, out = tmp_path / "made", tmp_path / "out"
    for shard, share in enumerate([0.25, 0.5]):
        case = Case("attend", "torch", "pallas", share, 0.125)
        Report({"device": "a card"}, Counter(passed=1), [("test", case)]).write(made / f"parity-{shard}.json")
    (made / "benchmarks.md").write_text("the timings")
    (made / "benchmarks.json").write_text("[1]")
    copy = python(f"import shutil; shutil.copytree({str(made)!r}, {str(out)!r}, dirs_exist_ok=True)")

    data, text = check([[Stage("copy", [copy], 300)]], out)
    assert data["passed"]
    assert data["benchmarks"] == [1]
    assert re.search(r"\| attend +\| torch +\| pallas +\| 2 +\| 0 +\| 0.50 +\| 0.12", text)
    for expected in ("GPU check: passed", "device a card", "2 passed", "the timings"):
        assert expected in text

    data, text = check([[Stage("nothing", [python("")], 300)]], out)
    assert data.keys() == {"passed", "stages"}, "an earlier run's results must not be reported again"


def test_an_unbounded_error_survives_the_json(tmp_path):
    written, read = Report(cases=[("test", Case("attend", "maths", "xla", math.inf, 0.5))]), Report()
    written.write(tmp_path / "parity.json")
    read.merge(tmp_path / "parity.json")
    assert read == written
    assert read.summary()[0]["beyond_bound"] == 1


def test_a_failure_or_a_crash_is_reported_and_later_stages_still_run(tmp_path):
    rounds = [
        [Stage("device", [python("")], 300)],
        [
            Stage("wrong", [python(""), python("raise SystemExit('the wrong answer')")], 300),
            Stage("crash", [python("import os; os.kill(os.getpid(), 9)")], 300),
        ],
        [Stage("last", [python("")], 300)],
    ]
    data, text = check(rounds, tmp_path)
    assert statuses(data) == {"device": "passed", "wrong": "failed", "crash": "failed", "last": "passed"}
    assert "GPU check: FAILED" in text
    assert "wrong-2.log, exit status 1:\nthe wrong answer" in text
    assert "crash-1.log, exit status -9" in text


def test_a_hung_stage_is_named_and_killed_with_its_children(tmp_path):
    lock = tmp_path / "lock"
    hang = f"""
import fcntl, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
fcntl.flock(held := open({str(lock)!r}, "w"), fcntl.LOCK_EX)
os.fork() and print("test_that_hangs", end="")
signal.pause()
"""
    rounds = [[Stage("device", [python("")], 300)], [Stage("kernel", [python(hang)], 5)]]
    data, text = check([*rounds, [Stage("last", [python("")], 300)]], tmp_path)
    assert statuses(data) == {"device": "passed", "kernel": "timed out", "last": "passed"}
    assert "kernel-1.log, still running at the limit:\ntest_that_hangs" in text
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises while the process or its child lives.


def test_the_limits_add_up_to_less_than_eight_minutes(tmp_path):
    rounds = gpu_check.plan(tmp_path, workers=4)
    assert sum(max(s.limit for s in each) + 2 * stages.GRACE * len(each) for each in rounds) < 8 * 60


def test_without_a_gpu_it_fails_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(gpu_check, "Stage", lambda name, commands, limit: Stage(name, commands, 500))
    assert gpu_check.main(["--out", str(tmp_path)]) == 1
    assert "the run would take place on the CPU" in capsys.readouterr().out
    data = json.loads((tmp_path / "report.json").read_text())
    assert list(statuses(data).values()) == ["failed", "not run", "not run", "not run"]


BARE_PYTEST = """
import sys, pytest
sys.modules.update(dict.fromkeys(["matplotlib", "xdist", "pytest_timeout"]))
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("name", ["parity", "kernel"])
def test_the_test_stages_collect_with_no_development_packages(tmp_path, name):
    (stage,) = (stage for stage in gpu_check.plan(tmp_path, workers=1)[1] if stage.name == name)
    arguments = [argument for argument in stage.commands[0][3:] if argument != "--require-gpu"]
    result = subprocess.run(
        [sys.executable, "-c", BARE_PYTEST, *arguments, "--collect-only"],
        cwd=gpu_check.ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_shards_run_every_test_once(tmp_path):
    (tmp_path / "test_many.py").write_text("".join(f"def test_{i}(): pass\n" for i in range(5)))
    command = [*gpu_check.PYTEST, str(tmp_path), "--rootdir", str(tmp_path)]
    outputs = [
        subprocess.check_output([*command, f"--shard={k}/2"], cwd=gpu_check.ROOT, text=True) for k in (1, 2)
    ]
    assert [re.findall(r"test_(\d) PASSED", output) for output in outputs] == [["0", "2", "4"], ["1", "3"]]
