"""The one device that both frameworks use, and the way arrays pass between them."""

import contextlib
import functools
import os
import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor


class DeviceError(RuntimeError):
    """The run cannot take place where it should."""


def choose_device(*, torch_has_gpu: bool, jax_platform: str, cpu_asked: bool) -> str:
    """Both on the GPU or both on the CPU: a side that fell back would make the run prove nothing."""
    if torch_has_gpu and jax_platform == "gpu":
        return "cuda"
    if jax_platform == "cpu" and (cpu_asked or not torch_has_gpu):
        return "cpu"
    raise DeviceError(
        f"JAX runs on the {jax_platform.upper()}, but torch finds {'a' if torch_has_gpu else 'no'} GPU. "
        "Install the CUDA build of both, or set JAX_PLATFORMS=cpu to compare them on the CPU."
    )


@functools.cache
def device() -> str:
    return choose_device(
        torch_has_gpu=torch.cuda.is_available(),
        jax_platform=jax.default_backend(),
        cpu_asked=os.environ.get("JAX_PLATFORMS") == "cpu",
    )


def kernel() -> str:
    """The `implementation` that runs the GPU kernels here: on a CPU, their interpreter."""
    return "pallas" if device() == "cuda" else "pallas_interpret"


def describe() -> dict[str, str]:
    name = torch.cuda.get_device_name() if device() == "cuda" else f"CPU ({platform.machine()})"
    versions = {package: version(package) for package in ("jax", "flax", "torch")}
    return {"device": name, "python": platform.python_version(), **versions}


@contextlib.contextmanager
def full_precision(dtype: torch.dtype) -> Iterator[None]:
    """float32 products without TF32, which JAX uses on a GPU by default. Other dtypes keep the defaults."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with jax.default_matmul_precision("highest" if dtype == torch.float32 else None):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """The tests' tensors are so small that more threads would only spin, on cores that JAX needs."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(dtype_name(dtype))


def to_jax(x: Tensor) -> jax.Array:
    """An exact copy that shares no memory with `x`, so it can be donated. int64 becomes int32."""
    x = x.detach().to("cpu", torch.int32 if x.dtype == torch.int64 else x.dtype, copy=True).contiguous()
    return jnp.array(x.view(torch.uint8).numpy().view(jax_dtype(x.dtype)))


def all_to_jax(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: to_jax(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}


def to_torch(x: jax.Array) -> Tensor:
    """An exact copy of a result, which must have been computed on the run's device."""
    found = {d.platform for d in x.devices()}
    if found != {"gpu" if device() == "cuda" else "cpu"}:
        raise DeviceError(f"JAX computed a result on {found}, while torch uses {device()}.")
    raw = torch.from_numpy(np.array(x, order="C").view(np.uint8))
    return raw.view(getattr(torch, x.dtype.name)).to(device())


class Random:
    """Seeded tensors on the run's device."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator(device()).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=device()).to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=device())

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device=device())

    def permutation(self, n: int) -> Tensor:
        return torch.randperm(n, generator=self._generator, device=device(), dtype=torch.int32)
