"""What every provider offers."""

from collections.abc import Callable
from typing import Any, Protocol

import torch


class ProviderLacksError(NotImplementedError):
    """A provider cannot do what was asked. Nothing was computed or written."""

    def __init__(self, provider: str, feature: str, cure: str = "The maths provider has it.") -> None:
        super().__init__(f"The {provider} provider lacks {feature}. {cure}")
        self.feature = feature


class Provider(Protocol):
    """Both functions have the signature and meaning that they have in flash-attn 2."""

    name: str
    version: str

    @property
    def flash_attn_varlen_func(self) -> Callable[..., Any]: ...

    @property
    def flash_attn_with_kvcache(self) -> Callable[..., Any]: ...


def check_kernel_limits(provider: str, q: torch.Tensor) -> None:
    """The limits of flash-attn 2's kernels, whoever ships them."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ProviderLacksError(provider, str(q.dtype).removeprefix("torch."))
    if q.shape[-1] > 256:
        raise ProviderLacksError(provider, "head_dim above 256")
