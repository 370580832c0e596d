import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("installed", [True, False])
def test_version(command, monkeypatch, installed):
    def version(name):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return {"jax-kv": "9.8.7"}[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    outcome = command("--version")
    assert (outcome.status, outcome.out) == (0, f"jax-kv {'9.8.7' if installed else project['version']}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "many"], "a whole number from 1, got 'many'"),
        (["-t", "nan"], "a number from 0"),
        (["-t", 1, "--top-p", 90], "at most 1"),
        (["--seed", 2**32], "from 0 to"),
        *(([flag, 2**70], "from 1 to 536,870,912") for flag in ("--capacity", "--page-size", "--num-pages")),
        (["-n", 2**70], "at most 536,870,912"),
        (["-n", "9" * 5000], "a whole number from 1"),
        (["-t", "1e999"], "a number from 0"),
        (["--top-k", 5], "add --temperature"),
        (["--repetition-penalty", 0], "a number above 0"),
        (["--stop", ""], "expected some text"),
        (["--ring"], "--ring needs --capacity"),
        (["--num-pages", 4], "needs --page-size"),
        (["--dtype", "int4"], "bfloat16"),
        (["--implementation", "cuda"], "invalid choice: 'cuda'"),
    ],
)
def test_a_wrong_flag_is_refused_before_loading(command, arguments, message):
    outcome = command("generate", "a", "--model", "/no/such/model", *arguments)
    assert outcome.status == 2
    assert message in outcome.err
    assert "Loading" not in outcome.err


def test_help_waits_for_neither_jax_nor_rich():
    command = [sys.executable, "-X", "importtime", "-m", "jax_kv.cli", "generate", "--help"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--implementation" in process.stdout
    assert not re.search(r"\| +(jax|numpy|rich)$", process.stderr, re.MULTILINE)
