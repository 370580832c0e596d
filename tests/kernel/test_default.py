"""When `implementation=None` takes the GPU kernels. The programs are lowered for an H100, not compiled."""

import pathlib
import re
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv.backends import switches
from tests.ptxsim import CARDS, cards

pytestmark = pytest.mark.kernel

ROOT = pathlib.Path(__file__).parents[2]


def attend(cache, token, implementation):
    return jax_kv.attend(token, token, token, cache, implementation=implementation)


def append(cache, token, _):
    return cache.append(token, token)


def keep(cache, token, _):
    return cache.keep(token[:, 0, 0, :4] > 0)


def uses_the_kernels(implementation=None, call=attend):
    [device] = cards.devices(CARDS["h100"])
    there = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("one",)), jax.P())
    token = jax.ShapeDtypeStruct((1, 1, 1, 32), jnp.bfloat16, sharding=there)

    def run(token):
        cache = jax_kv.KVCache.create(batch_size=1, capacity=16, num_kv_heads=1, head_dim=32)
        return call(cache, token, implementation)

    with jax.default_device(device):
        return "mosaic_gpu" in jax.jit(run).lower(token).as_text()


# A machine with a GPU may have any JAX, so these tests say which version it is.
@pytest.fixture(autouse=True)
def on_a_tested_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.11.2")


def test_a_jax_that_ci_does_not_cover_gets_xla_and_is_told_once(monkeypatch, caplog):
    assert uses_the_kernels()
    assert not caplog.messages
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    assert not uses_the_kernels()
    assert not uses_the_kernels()
    [message] = caplog.messages
    assert re.search(r"uses XLA .* tested on JAX 0\.11\.2 .* this is JAX 0\.99\.0.*'pallas'", message)
    assert uses_the_kernels("pallas")


@pytest.mark.parametrize("call", [append, keep])
def test_append_and_keep_take_the_kernels_only_where_attention_would(monkeypatch, call):
    assert uses_the_kernels(call=call)
    with monkeypatch.context() as patch:
        patch.setattr(switches, "read", lambda: switches.Switches(False, False, default_to_xla=True))
        assert not uses_the_kernels(call=call)
    monkeypatch.setattr(jax, "__version__", "0.98.0")
    assert not uses_the_kernels(call=call)


def test_without_a_part_of_mosaic_xla_serves_and_the_part_is_named(monkeypatch, caplog):
    monkeypatch.delattr("jax.experimental.mosaic.gpu.utils.memref_ptr")
    assert not uses_the_kernels()
    assert "memref_ptr" in caplog.text
    with pytest.raises(jax_kv.UnsupportedError, match="memref_ptr"):
        uses_the_kernels("pallas")


def test_the_listed_parts_are_those_that_the_kernels_use():
    from jax_kv.backends.gpu import support

    paths = set(pathlib.Path(support.__file__).parent.rglob("*.py")) - {pathlib.Path(support.__file__)}
    used = re.findall(r"\b(?:plgpu|mgpu)(?:\.\w+)+", "".join(path.read_text() for path in paths))
    assert set(used) == set(support.PARTS)


def test_the_tested_versions_are_those_that_ci_compiles_on():
    from jax_kv.backends.gpu import support

    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    assert set(re.findall(r"jax-cuda13-plugin==([\d.]+)", str(groups))) == set(support.TESTED)
