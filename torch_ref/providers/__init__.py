"""Providers: three implementations of flash-attn's two functions."""

from importlib.util import find_spec

import torch

from torch_ref.providers.aten import TorchKernels
from torch_ref.providers.base import Provider, ProviderLacksError
from torch_ref.providers.maths import Maths
from torch_ref.providers.package import FlashAttn

__all__ = ["PROVIDERS", "Provider", "ProviderLacksError", "best_provider", "get_provider"]

PROVIDERS: dict[str, type[Provider]] = {"flash-attn": FlashAttn, "torch": TorchKernels, "maths": Maths}


def _has_flash_hardware(device: torch.device | str) -> bool:
    if torch.device(device).type != "cuda" or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def get_provider(name: str, device: torch.device | str) -> Provider:
    """The provider of that name, or `ProviderLacksError` if it cannot run on `device`."""
    if name not in PROVIDERS:
        raise ValueError(f"The provider must be one of {list(PROVIDERS)}; got {name!r}.")
    if name != "maths" and not _has_flash_hardware(device):
        raise ProviderLacksError(name, f"a kernel for {device}", "It needs an NVIDIA GPU, Ampere or newer.")
    return PROVIDERS[name]()


def best_provider(device: torch.device | str) -> Provider:
    """The nearest thing to flash-attn on `device`. A broken installation of flash-attn is an error."""
    if not _has_flash_hardware(device):
        return Maths()
    # Version 4 installs a package of the same name, without version 2's extension or functions.
    return FlashAttn() if find_spec("flash_attn_2_cuda") else TorchKernels()
