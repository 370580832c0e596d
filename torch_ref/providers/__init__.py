"""Providers: four implementations of flash-attn's two functions."""

from importlib.util import find_spec

import torch

from torch_ref.providers import hopper
from torch_ref.providers.aten import TorchKernels
from torch_ref.providers.base import Provider, ProviderLacksError
from torch_ref.providers.hopper import FlashAttn3
from torch_ref.providers.maths import Maths
from torch_ref.providers.package import FlashAttn

__all__ = ["PROVIDERS", "Provider", "ProviderLacksError", "best_provider", "get_provider", "is_installed"]

PROVIDERS: dict[str, type[Provider]] = {
    "flash-attn-3": FlashAttn3,
    "flash-attn": FlashAttn,
    "torch": TorchKernels,
    "maths": Maths,
}
# Version 4 installs a package of version 2's name, without its extension or functions.
_MODULES = {"flash-attn-3": hopper.PACKAGE, "flash-attn": "flash_attn_2_cuda"}
_AMPERE, _HOPPER = 8, 9


def _generation(device: torch.device | str) -> int:
    """The major compute capability of an NVIDIA GPU, and 0 for any other device."""
    if torch.device(device).type != "cuda" or not torch.cuda.is_available():
        return 0
    return torch.cuda.get_device_capability(device)[0]


def _runs_on(name: str, device: torch.device | str) -> bool:
    if name == "flash-attn-3":
        return _generation(device) == _HOPPER
    return name == "maths" or _generation(device) >= _AMPERE


def is_installed(name: str) -> bool:
    """Whether the provider's package is there. It may still fail to import."""
    return name not in _MODULES or find_spec(_MODULES[name]) is not None


def get_provider(name: str, device: torch.device | str) -> Provider:
    """The provider of that name, or `ProviderLacksError` if it cannot run on `device`."""
    if name not in PROVIDERS:
        raise ValueError(f"The provider must be one of {list(PROVIDERS)}; got {name!r}.")
    if not _runs_on(name, device):
        cards = "a Hopper such as the H100" if name == "flash-attn-3" else "Ampere or newer"
        raise ProviderLacksError(name, f"a kernel for {device}", f"It needs an NVIDIA GPU, {cards}.")
    return PROVIDERS[name]()


def best_provider(device: torch.device | str) -> Provider:
    """The first provider that is installed and runs on `device`. A broken installation is an error."""
    return next(make() for name, make in PROVIDERS.items() if _runs_on(name, device) and is_installed(name))
