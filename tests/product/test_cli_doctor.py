import re

import jax
import jax.numpy as jnp
import pytest

import jax_kv
from jax_kv.cli import doctor


def test_versions_devices_and_the_back_end_with_its_reason(command):
    outcome = command("doctor")
    assert outcome.status == 0
    assert re.search(rf"^jax +{re.escape(jax.__version__)}$", outcome.out, re.MULTILINE)
    assert re.search(r"^Device 0 +cpu$", outcome.out, re.MULTILINE)
    assert re.search(r"^CPU kernel +built, and uses (avx512|avx2|neon|baseline) ", outcome.out, re.MULTILINE)
    assert re.search(r"^Back end, bfloat16 +cpu: \w+", outcome.out, re.MULTILINE)
    rows = re.findall(r"^Implementation +'(\w+)' (can|cannot) run", outcome.out, re.MULTILINE)
    assert rows[:3] == [("xla", "can"), ("cpu", "can"), ("pallas", "cannot")]
    switches = re.findall(r"^Switch +JAX_KV_(\w+)=0$", outcome.out, re.MULTILINE)
    assert switches == ["DISABLE_DEPENDENT_LAUNCH", "DISABLE_HOPPER_PREFILL", "DEFAULT_TO_XLA"]
    assert "cpu agrees with xla" in outcome.out
    assert re.search(r"^Bandwidth +[\d.]+ GB/s decoding 4 rows of 4096 tokens", outcome.out, re.MULTILINE)


def test_a_named_back_end_that_cannot_run_fails(command):
    outcome = command("doctor", "--implementation", "pallas")
    assert outcome.status == 1
    assert re.fullmatch(r"jax-kv: .*pallas.*\n", outcome.err)


@pytest.mark.exhaustive
@pytest.mark.kernel
def test_the_gpu_branch_through_the_interpreter(command, monkeypatch):
    monkeypatch.setattr(doctor, "LAUNCHES", ())  # `tests/kernel` emulates them.
    outcome = command("doctor", "--implementation", "pallas_interpret")
    assert outcome.status == 0, outcome.err
    assert "pallas_interpret agrees with xla" in outcome.out
    assert re.search(r"Bandwidth +[\d.e-]+ GB/s .* says nothing of a GPU", outcome.out)


@pytest.mark.parametrize(("launch", "factor"), [("decode", 1.1), ("decode", jnp.nan), ("prefill", 1.1)])
def test_a_kernel_that_is_wrong_in_one_head_is_caught(command, monkeypatch, launch, factor):
    attend = jax_kv.attend

    def faulty(query, *arguments, implementation, **options):
        out, cache = attend(query, *arguments, implementation="xla", **options)
        wrong = implementation != "xla" and (query.shape[1] > 1) == (launch == "prefill")
        return out.at[0, 0, 0].multiply(factor) if wrong else out, cache

    monkeypatch.setattr(doctor, "_ON_CPU", doctor._SMALL)
    monkeypatch.setattr(doctor, "LAUNCHES", ["prefill, plain"])
    for module in (doctor, jax_kv):
        monkeypatch.setattr(module, "attend", faulty)
    outcome = command("doctor", "--implementation", "cpu")
    assert outcome.status == 1
    assert re.search(rf"\nLaunching +{launch}, plain\n$", outcome.out)
    assert "differs from xla" in outcome.err
