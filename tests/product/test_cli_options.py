import importlib.metadata
import tomllib
from pathlib import Path

import pytest


@pytest.mark.parametrize("installed", [True, False])
def test_version(command, monkeypatch, installed):
    def version(name):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return {"jax-kv": "9.8.7"}[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    outcome = command("--version")
    assert (outcome.status, outcome.out) == (0, f"jax-kv {'9.8.7' if installed else project['version']}\n")
