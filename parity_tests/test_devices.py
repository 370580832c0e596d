"""Two frameworks on one device: memory, fallbacks, float32 precision and the arrays between them."""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch

import jax_kv
from parity_tests.harness import devices
from parity_tests.harness.devices import DeviceError, Random, choose_device, full_precision, to_jax, to_torch

BOTH = """
import json, {order}
from parity_tests.harness.devices import Random, device, to_jax, to_torch

x = Random(0).integers(4, 64, 64).float()
found = {{"device": device(), "agree": torch.equal(to_torch(to_jax(x) @ to_jax(x)), x @ x)}}
found["preallocate"] = __import__("os").environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
if device() == "cuda":
    held = jax.devices()[0].memory_stats()["pool_bytes"], torch.cuda.memory_reserved()
    found["modest"] = max(held) < torch.cuda.mem_get_info()[1] / 10
print(json.dumps(found))
"""


@pytest.mark.parametrize("order", ["torch, jax", "jax, torch"])
def test_both_frameworks_share_the_device_in_either_import_order(pytestconfig, order):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    command = [sys.executable, "-c", BOTH.format(order=order)]
    found = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment))
    on_a_gpu = {"modest": True} if devices.device() == "cuda" else {}
    assert found == {"device": devices.device(), "agree": True, "preallocate": "false", **on_a_gpu}


@pytest.mark.parametrize(
    ("torch_has_gpu", "jax_platform", "cpu_asked", "chosen"),
    [(True, "gpu", False, "cuda"), (False, "cpu", False, "cpu"), (True, "cpu", True, "cpu")],
)
def test_the_device_is_the_one_that_both_have(torch_has_gpu, jax_platform, cpu_asked, chosen):
    assert (
        choose_device(torch_has_gpu=torch_has_gpu, jax_platform=jax_platform, cpu_asked=cpu_asked) == chosen
    )


@pytest.mark.parametrize(("torch_has_gpu", "jax_platform"), [(True, "cpu"), (False, "gpu"), (False, "tpu")])
def test_a_side_that_fell_back_to_the_cpu_fails_the_run(torch_has_gpu, jax_platform):
    with pytest.raises(DeviceError, match=f"JAX runs on the {jax_platform.upper()}, but torch finds"):
        choose_device(torch_has_gpu=torch_has_gpu, jax_platform=jax_platform, cpu_asked=False)


def test_a_result_from_another_device_fails_the_run(monkeypatch):
    result = jnp.ones(2)
    other = {"cpu": "cuda", "cuda": "cpu"}[devices.device()]
    monkeypatch.setattr(devices, "device", lambda: other)
    with pytest.raises(DeviceError, match="JAX computed a result on"):
        to_torch(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool])
def test_arrays_cross_exactly_and_share_no_memory(dtype):
    x = (3 * Random(0).normal(4, 6)).to(dtype)[:, 1::2].T
    kept, crossed = x.clone(), to_jax(x)
    x.zero_()
    assert crossed.tolist() == kept.tolist()
    torch.testing.assert_close(to_torch(crossed), kept, rtol=0, atol=0)


def attend(q, k, cached):
    cache = jax_kv.KVCache.create(batch_size=2, capacity=256, num_kv_heads=2, head_dim=64, dtype=q.dtype)
    return jax_kv.attend(q, k, k, cache if cached else None, implementation="xla")[0]


FLOAT32_CALLS = {
    "attend": lambda q, k: attend(q, k, True),
    "attend without a cache": lambda q, k: attend(q, k, False),
    "flash_attn_with_kvcache": lambda q, k: jax_kv.flash_attn_with_kvcache(q, k, k, implementation="xla")[0],
}


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", FLOAT32_CALLS)
def test_float32_products_on_a_gpu_follow_jaxs_setting(name, tokens):
    """A CPU ignores the setting, so this reads the program that a GPU would be given."""
    q, k = (jax.ShapeDtypeStruct((2, tokens, heads, 64), jnp.float32) for heads in (4, 2))

    def at_full_precision():
        text = jax.jit(FLOAT32_CALLS[name]).trace(q, k).lower(lowering_platforms=("cuda",)).as_text()
        return {"HIGHEST" in product for product in re.findall(r"stablehlo\.dot_general.*", text)}

    assert at_full_precision() == {False}
    with full_precision(torch.float32):
        assert at_full_precision() == {True}


def test_parity_turns_tf32_off_in_torch_too():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with full_precision(torch.float32):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(before)
