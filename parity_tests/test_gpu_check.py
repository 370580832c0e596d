"""The GPU check's stage runner and report, with small commands for stages, and its rehearsal."""

import fcntl
import json
import math
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from jax_kv.cli import launches
from parity_tests import gpu_check, gpu_report, smoke, stages
from parity_tests.report import Comparison, Report
from parity_tests.stages import Stage


def python(code):
    return [sys.executable, "-S", "-c", code]


def check(rounds, out):
    verdict = gpu_check.run(rounds, out, out / "all.tar.gz", 3000)
    data = json.loads((out / "report.json").read_text())
    assert (data["verdict"], data["passed"]) == (verdict, verdict == "passed")
    return data, (out / "report.md").read_text()


def statuses(data):
    return {stage["name"]: stage["status"] for stage in data["stages"]}


def test_one_report_gathers_every_shard_and_the_benchmark(tmp_path):
    made, out = tmp_path / "made", tmp_path / "out"
    for shard, share in enumerate([0.25, 0.5]):
        case = Comparison("attend", "torch", "pallas", share, 0.125)
        Report({"device": "a card"}, Counter(passed=1), [("test", case)]).write(made / f"parity-{shard}.json")
    (made / "headline").mkdir()
    (made / "headline/benchmarks.md").write_text("the timings")
    (made / "headline/benchmarks.json").write_text("[1]")
    (made / "notes.txt").write_text("not the check's")
    copy = python(f"import shutil; shutil.copytree({str(made)!r}, {str(out)!r}, dirs_exist_ok=True)")

    data, text = check([[Stage("copy", [copy], 300)]], out)
    assert data["passed"]
    assert data["headline"] == [1]
    assert re.search(r"\| attend +\| torch +\| pallas +\| 2 +\| 0 +\| 0.50 +\| 0.12", text)
    for expected in ("GPU check: passed", "device a card", "2 passed", "the timings"):
        assert expected in text
    with tarfile.open(out / "all.tar.gz") as archive:
        assert archive.extractfile("gpu-check/report.md").read().decode() == text
        names = {name.removeprefix("gpu-check/") for name in archive.getnames()}
    assert {"copy-1.log", "parity-1.json", "headline/benchmarks.json"} <= names
    assert "notes.txt" not in names

    data, text = check([[Stage("nothing", [python("")], 300)]], out)
    assert data.keys() == {"passed", "verdict", "switches", "stages"}, (
        "an earlier run's results must not be reported again"
    )
    assert (out / "notes.txt").exists()

    check([[Stage("nothing", [python("")], 300)]], out)
    assert (out / "earlier-2-all.tar.gz").exists()
    with tarfile.open(out / "earlier-1-all.tar.gz") as archive:
        assert "the timings" in archive.extractfile("gpu-check/report.md").read().decode()


def test_an_unbounded_error_survives_the_json(tmp_path):
    written, read = Report(cases=[("test", Comparison("attend", "maths", "xla", math.inf, 0.5))]), Report()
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


@pytest.mark.exhaustive
def test_a_hung_stage_is_named_and_killed_with_its_children(tmp_path):
    lock = tmp_path / "lock"
    hang = f"""
import fcntl, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
fcntl.flock(held := open({str(lock)!r}, "w"), fcntl.LOCK_EX)
os.fork() and print("test_that_hangs", end="")
signal.pause()
"""
    rounds = [[Stage("device", [python("")], 300)], [Stage("headline", [python(hang)], 0.5)]]  # For 5 s.
    data, text = check([*rounds, [Stage("last", [python("")], 300)]], tmp_path)
    assert statuses(data) == {"device": "passed", "headline": "timed out", "last": "passed"}
    assert "GPU check: OUT OF TIME" in text
    assert "headline-1.log, still running at the limit:\ntest_that_hangs" in text
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises while the process or its child lives.


@pytest.mark.parametrize("seconds", [250, 570, 2000])
def test_stages_that_all_hang_end_within_the_limit_and_use_it(tmp_path, seconds):
    rounds, left = gpu_check.plan(tmp_path, workers=4), seconds
    for nth in range(len(rounds)):
        limits = [stage.limit for stage in gpu_check.limited(rounds[nth:], left)]
        assert min(limits) > 0
        assert nth > 1 or seconds / 10 < limits[0] < seconds / 4, "smoke and headline scale too"
        left -= max(limits) + 2 * stages.GRACE * len(limits)
    assert left == pytest.approx(0, abs=1e-6)


# The real smoke command, on two launches of which the second does FAULT unless all of CURE are set.
FAULTY_SMOKE = """
import os, signal, sys
from parity_tests import smoke
class Launch:
    def __init__(self, faulty):
        self.faulty = faulty and not all(os.environ.get(name) == "1" for name in CURE)
    def prepare(self, implementation):
        return lambda: [[(FAULT) if self.faulty and implementation != "xla" else 1.0]]
smoke.PATIENCE["pallas_interpret"] = 1
smoke.launches.LAUNCHES = {"faulty": Launch(True), "next": Launch(True)}
sys.exit(smoke.main())
"""
DEPENDENT, HOPPER = "JAX_KV_DISABLE_DEPENDENT_LAUNCH", "JAX_KV_DISABLE_HOPPER_PREFILL"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "state", "cure"),
    [
        ("signal.pause()", "hung", [HOPPER]),
        ("2.0", "wrong", [DEPENDENT, HOPPER]),
        ("os.kill(os.getpid(), 9)", "crashed", ["NOTHING_CURES_IT"]),
    ],
)
def test_a_smoke_failure_is_retried_with_the_switches_and_the_cure_is_kept(tmp_path, fault, state, cure):
    code = FAULTY_SMOKE.replace("CURE", repr(cure)).replace("(FAULT)", fault)
    commands = [python(""), [sys.executable, "-c", code, f"--results={tmp_path}/smoke-2.jsonl"]]
    show = python("import os; print(*sorted(name for name in os.environ if 'JAX_KV_DISABLE' in name))")
    first = Stage("smoke", commands, 300, {"JAX_PLATFORMS": "cpu"})
    data, text = check([[first], [Stage("later", [show], 300)]], tmp_path)
    assert data["verdict"] == "failed"
    assert re.search(rf"faulty +\| {state.upper()} ", text)
    assert [each["state"] for each in data["smoke"]] == [state, "wrong" if state == "wrong" else "not run"]
    for name, switches in gpu_report.RETRIES.items():
        assert statuses(data)[name] == ("passed" if switches.keys() >= set(cure) else "failed")
    if state == "crashed":
        assert statuses(data)["later"] == "not run"
    else:
        assert (tmp_path / "later-1.log").read_text().split() == cure == list(data["switches"])
        assert f"went away with `{cure[0]}=1" in text


def recording(*records):
    """A command that records launches as smoke does, when `--results` is added."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    return f"import signal, sys; open(sys.argv[-1].partition('=')[2], 'w').write({lines!r})"


def test_one_right_smoke_launch_lets_the_check_go_on_and_errors_stay_text(tmp_path, capsys):
    error = "a | <b> ``` \x1b[2J"
    code = recording(
        {"launch": "one", "state": "right"}, {"launch": "two", "state": "wrong", "detail": error}
    )
    command = [*python(f"{code}; sys.exit({error!r})"), f"--results={tmp_path}/smoke-1.jsonl"]
    data, text = check([[Stage("smoke", [command], 300)], [Stage("later", [python("")], 300)]], tmp_path)
    assert statuses(data) == dict.fromkeys(gpu_report.SMOKE_STAGES, "failed") | {"later": "passed"}
    assert r"| WRONG  | a \| \<b\> \`\`\` \x1b\[2J |" in text
    assert "````\nsmoke-1.log, exit status 1:\na | <b> ``` \\x1b[2J\n````" in text
    assert "\x1b" not in text + capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_smoke_stage_that_is_only_slow_is_not_wrong_and_stops_nothing(tmp_path, monkeypatch):
    code = recording({"launch": "slow", "state": "compiling"})
    command = [*python(f"{code}; signal.pause()"), f"--results={tmp_path}/smoke-1.jsonl"]
    rounds = [[Stage("smoke", [command], 0.5)], [Stage("headline", [python("")], 300)]]  # Smoke has 5 s.
    monkeypatch.setattr(gpu_check, "plan", lambda *_, **__: rounds)
    assert gpu_check.main(["--seconds=3000", "--out", str(tmp_path)]) == 124
    data = json.loads((tmp_path / "report.json").read_text())
    assert statuses(data) == {"smoke": "timed out", "headline": "passed"}
    assert data["smoke"][0]["state"] == data["verdict"] == "out of time"


@pytest.mark.parametrize(
    ("stage", "file", "right", "wrong"),
    [
        ("smoke", "smoke-1.jsonl", '{"launch": "a", "state": "right"}', '{"launch": "a", "state": "wrong"}'),
        ("kernel", "kernel-1.txt", "", "FAILED test_it"),
        ("races", "races/benchmarks.json", '{"races": [{"failed": false}]}', '{"races": [{"failed": true}]}'),
    ],
)
def test_running_out_of_time_hides_no_failure(tmp_path, stage, file, right, wrong):
    (tmp_path / "races").mkdir()
    for text, status in ((right, "timed out"), (wrong, "failed")):
        (tmp_path / file).write_text(text)
        assert (
            gpu_report.judge(stages.Outcome(stage, "timed out", 1, 1, "", [None]), tmp_path).status == status
        )


@pytest.mark.parametrize(("cached", "state"), [(1.01, "right"), (1.1, "wrong"), (math.nan, "wrong")])
def test_a_smoke_launch_is_judged_by_its_cache_too(cached, state):
    launch = launches.Launch(lambda name: [np.ones(1), np.full(1, 1.0 if name == "xla" else cached)], list)
    assert smoke.judge(launch, "pallas", print)[0] == state


@pytest.mark.exhaustive
def test_no_warning_fails_a_test_stage_or_the_gpu_workflow(tmp_path):
    (tmp_path / "test_warns.py").write_text(
        "import warnings\ndef test_it(): warnings.warn('no CUDA context')"
    )
    settings = ["-c", str(gpu_check.ROOT / "pyproject.toml"), str(tmp_path), f"--journal={tmp_path}/j.json"]
    workflow = (gpu_check.ROOT / ".github/workflows/gpu.yml").read_text()
    assert re.findall(r"-W ?\S+", workflow) == [each for each in gpu_check.PYTEST if each.startswith("-W")]
    printed = subprocess.check_output([*gpu_check.PYTEST, *settings], cwd=gpu_check.ROOT, text=True)
    assert "UserWarning: no CUDA context" in printed


def test_only_the_benchmarks_are_autotuned(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    show = python("import os; print(os.environ['XLA_FLAGS'], os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])")
    planned = [stage for each in gpu_check.plan(tmp_path, workers=1) for stage in each]
    stages.run_together([Stage(s.name, [show], 300, s.environment) for s in planned], tmp_path, tmp_path)
    for name in gpu_check.STAGES:
        untuned = " --xla_gpu_autotune_level=0" * (name in ("smoke", "parity", "kernel"))
        assert (tmp_path / f"{name}-1.log").read_text() == f"--mine{untuned} false\n"


@pytest.mark.exhaustive
def test_a_killed_test_stage_keeps_its_results(tmp_path):
    (tmp_path / "test_cut.py").write_text("""
import os
def test_right(record_property): record_property("parity", ["attend", "torch", "pallas", 0.5, 0.25])
def test_wrong(): raise ValueError("the evidence")
def test_killed(): os.kill(os.getpid(), 9)
""")
    command = [
        *gpu_check.PYTEST,
        str(tmp_path),
        f"--rootdir={tmp_path}",
        f"--journal={tmp_path}/parity-1.json",
    ]
    data, text = check([[Stage("parity", [command], 300)]], tmp_path)
    assert [case["share"] for case in data["parity"]["cases"]] == [0.5]
    assert "Tests: 1 failed, 1 passed.\n\n- Failed: test_cut.py::test_wrong" in text
    assert "the evidence" in (tmp_path / "parity-1.txt").read_text()


@pytest.mark.exhaustive
def test_without_a_gpu_it_fails_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(gpu_check, "limited", lambda rounds, seconds: [replace(rounds[0][0], limit=500)])
    assert gpu_check.main(["--out", str(tmp_path), "--stages", "kernel", "smoke"]) == 1
    assert "the run would take place on the CPU" in capsys.readouterr().out
    data = json.loads((tmp_path / "report.json").read_text())
    assert statuses(data) == {"smoke": "failed", "kernel": "not run"}


@pytest.mark.exhaustive
@pytest.mark.kernel
def test_the_real_stages_pass_a_rehearsal_on_the_cpu(tmp_path):
    # Smoke's launches are emulated in `tests/kernel`, so one is enough here.
    assert smoke.main(["decode, plain"]) == 0
    groups = [command[3] for command in gpu_check.plan(tmp_path, workers=1)[0][0].commands]
    assert [name for group in groups for name in launches.LAUNCHES if group in name] == list(
        launches.LAUNCHES
    )
    status = gpu_check.main(["--rehearse", "--out", str(tmp_path), "--stages", *gpu_check.STAGES[1:-1]])
    assert status == 0, (tmp_path / "report.md").read_text()
    data = json.loads((tmp_path / "report.json").read_text())
    assert data["parity"]["cases"]
    assert data["kernel"]["outcomes"] == {"passed": 1}
    for name in ("headline", "races", "decoder"):
        [race] = data[name]["races"]
        assert race["appends"].keys() > {"jax_kv"}


BARE_PYTEST = """
import sys, pytest
sys.modules.update(dict.fromkeys(["matplotlib", "xdist", "pytest_timeout"]))
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["parity", "kernel"])
def test_the_test_stages_collect_with_no_development_packages(tmp_path, name):
    (stage,) = (stage for stage in gpu_check.plan(tmp_path, workers=1)[2] if stage.name == name)
    arguments = [argument for argument in stage.commands[0][3:] if argument != "--require-gpu"]
    result = subprocess.run(
        [sys.executable, "-c", BARE_PYTEST, *arguments, "--collect-only"],
        cwd=gpu_check.ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.exhaustive
def test_shards_run_every_test_once(tmp_path):
    (tmp_path / "test_many.py").write_text("".join(f"def test_{i}(): pass\n" for i in range(5)))
    command = [*gpu_check.PYTEST, str(tmp_path), "--rootdir", str(tmp_path), f"--journal={tmp_path}/j.json"]
    outputs = [
        subprocess.check_output([*command, f"--shard={k}/2"], cwd=gpu_check.ROOT, text=True) for k in (1, 2)
    ]
    assert [re.findall(r"test_(\d) PASSED", output) for output in outputs] == [["0", "2", "4"], ["1", "3"]]
