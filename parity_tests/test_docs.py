"""The manual's samples that need torch, and the commands that it gives for this suite."""

import re
from pathlib import Path

import pytest
import torch

from parity_tests import gpu_check
from parity_tests.harness.devices import full_precision

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize(
    "page", ["parity.md", pytest.param("migrating.md", marks=[pytest.mark.download, pytest.mark.exhaustive])]
)
def test_samples_run(page):
    samples = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.S | re.M)
    assert any("assert" in sample for sample in samples)
    namespace = {}
    with full_precision(torch.float32):
        for number, sample in enumerate(samples, 1):
            exec(compile(sample, f"{page}, sample {number}", "exec"), namespace)


def test_every_option_in_the_manual_exists(pytestconfig, capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["--help"])
    check_options = capsys.readouterr().out
    options = re.findall(r"^\| `(--[\w-]+)", (DOCS / "parity.md").read_text(encoding="utf-8"), re.M)
    assert options
    for option in options:
        if option not in check_options:
            pytestconfig.getoption(option)  # Raises for an option that pytest does not know.
