"""A process can compile for one architecture only, so tests start one for each card."""

import os
import subprocess
import sys


def run(module, *arguments, **environment):
    """What `python -m module` prints. It must succeed."""
    command, environment = [sys.executable, "-m", module, *arguments], {"JAX_PLATFORMS": "cpu", **environment}
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr[-3000:]
    return process.stdout
