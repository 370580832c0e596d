"""The real flash-attn package."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch_ref.providers.base import ProviderLacksError, check_kernel_limits


class FlashAttn:
    name = "flash-attn"

    def __init__(self) -> None:
        try:
            package = importlib.import_module("flash_attn")
            self.flash_attn_varlen_func = self._guarded(package.flash_attn_varlen_func)
            self.flash_attn_with_kvcache = self._guarded(package.flash_attn_with_kvcache)
        except (ImportError, AttributeError) as error:
            cure = f"Install torch, then flash-attn 2 with --no-build-isolation ({error})."
            raise ProviderLacksError(self.name, "its package", cure) from error
        self.version: str = package.__version__

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function` to raise `ProviderLacksError` beyond its limits, which are not failures."""
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            check_kernel_limits(self.name, given["q"])
            if given.get("block_table") is not None and given[names[1]].shape[1] % 256:
                raise ProviderLacksError(self.name, "pages that are no multiple of 256")
            return function(*args, **kwargs)

        return call
