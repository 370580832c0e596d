"""The manual's samples that need torch, and the commands that it gives for this suite."""

import re

import pytest
import torch

from parity_tests import gpu_check
from parity_tests.harness.devices import full_precision
from tests.manual import ROOT, pages_with_samples, read, run_samples, samples


@pytest.mark.parametrize("page", pages_with_samples(needing_torch=True))
def test_samples_run(page):
    assert any("assert" in sample for sample in samples(page))
    with full_precision(torch.float32):
        run_samples(page)


def test_every_option_in_the_manual_exists(pytestconfig, capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["--help"])
    check_options = capsys.readouterr().out
    options = re.findall(r"^\| `(--[\w-]+)", read(ROOT / "docs" / "parity.md"), re.M)
    assert options
    for option in options:
        if option not in check_options:
            pytestconfig.getoption(option)  # Raises for an option that pytest does not know.
