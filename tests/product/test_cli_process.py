"""What only a real process shows: signals, pipes, encodings and the compilation cache."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def start(scripted_checkpoint, cache_home):
    def run(*arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not re.match("JAX_.*CACHE", name)}
        return subprocess.Popen(
            [sys.executable, "-m", "jax_kv.cli", "generate", "--model", scripted_checkpoint, *arguments],
            cwd=Path(__file__).parents[2],
            env=inherited | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(cache_home)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    # A background job ignores SIGINT, and so would its children, unless this process handles it.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    signal.signal(signal.SIGINT, before)


LONG = "--capacity", "4096", "-n", "4000"


def test_ctrl_c_ends_cleanly_and_a_second_run_compiles_nothing(start):
    with start("q", *LONG) as process:
        assert process.stdout.read(2) == b"qz"
        process.send_signal(signal.SIGINT)
        out, err = process.stdout.read(), process.stderr.read()
    assert process.returncode == 130
    assert out.lstrip(b"z") == b"\n"
    assert err.endswith(b"prompt tokens\nInterrupted.\n")

    process = start("a", *LONG, PYTHONIOENCODING="ascii", JAX_LOG_COMPILES="1")
    out, err = process.communicate()
    assert (process.returncode, out) == (0, b"a[b]\\xe9\x1b\\U0001f600\n")  # An ASCII terminal is no error.
    assert err.count(b"Persistent compilation cache hit") == err.count(b"Finished XLA compilation") > 0


@pytest.mark.exhaustive
def test_a_closed_pipe_ends_quietly(start):
    with start("q", *LONG) as process:
        process.stdout.close()
        lines = process.stderr.read().decode().splitlines()
    assert process.returncode == 141
    assert [line.split()[0] for line in lines] == ["Loading", "Compiling,"]


NOISY_LIBRARY = """
import logging, sys, warnings
import jax_kv, jax_kv.cli

def load_tokenizer(name, **options):
    log = logging.getLogger("another")
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    log.warning("logged %s", name, exc_info=OSError(f"attached {name}"))
    warnings.warn(f"warned {name}")
    raise ValueError(f"raised {name}") from OSError(f"caused {name}")

jax_kv.load_tokenizer = load_tokenizer
sys.argv[1:] = ["generate", "a", "--debug", "--model", "\\x9b2J\\u202e"]
jax_kv.cli.main()
"""


def test_log_lines_warnings_and_tracebacks_spell_out_control_characters(cache_home):
    process = subprocess.run(
        [sys.executable, "-c", NOISY_LIBRARY],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XDG_CACHE_HOME": str(cache_home), "PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 1
    assert not {"\x9b", "\u202e"} & set(process.stderr)
    for path in ("Loading", "logged", "attached", "warned", "caused", "raised"):
        assert rf"{path} \x9b2J\u202e" in process.stderr


def test_ctrl_c_while_jax_is_imported_ends_quietly(start):
    with start("q", *LONG, PYTHONPROFILEIMPORTTIME="1") as process:
        next(line for line in process.stderr if b" jax._src" in line)
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == 130
    assert b"Traceback" not in err
