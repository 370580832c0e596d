"""flash-attn's tolerance rule, and the judge that applies it to jax_kv and to the provider.

The maths provider computes each case twice: `reference` in float64, and `plain` in the dtype under test. The
error of `plain` shows what rounding alone costs, and so sets the bound on the other results' errors.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from parity_tests.harness.devices import device, full_precision, one_torch_thread
from parity_tests.harness.function import DeclinedError, Function
from parity_tests.report import Comparison
from tests.internals import CpuBackend
from torch_ref import Provider, ProviderLacksError, get_provider

Results = dict[str, Tensor]
# `rule(result, reference, plain)` is the result's error as a share of its bound, so at most 1 passes.
Rule = Callable[[Tensor, Tensor, Tensor], float]


class ParityError(AssertionError):
    """A result lies outside its bound."""


def errors(result: Tensor, reference: Tensor) -> Tensor:
    """Equal infinities agree, and NaN is infinitely wrong."""
    if result.shape != reference.shape:
        raise ParityError(f"A result has shape {tuple(result.shape)}, not {tuple(reference.shape)}.")
    gap = (result.double() - reference).abs().masked_fill(result == reference, 0)
    return gap.nan_to_num(nan=math.inf, posinf=math.inf)


def flash_rule(factor: int = 3) -> Rule:
    """`max|result - reference| <= factor * max|plain - reference| + 1e-5`."""

    def share(result: Tensor, reference: Tensor, plain: Tensor) -> float:
        bound = factor * float(errors(plain, reference).max()) + 1e-5
        if not math.isfinite(bound):
            raise ParityError("The plain formula is not finite here, so it bounds nothing.")
        return float(errors(result, reference).max()) / bound

    return share


def exactly(result: Tensor, reference: Tensor, plain: Tensor) -> float:
    return math.inf if errors(result, reference).any() else 0.0


def rounded_once(result: Tensor, reference: Tensor, plain: Tensor) -> float:
    """For rotated keys: flash-attn's 1e-3 in fp16, absolute and relative, scaled for other dtypes."""
    tolerance = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-6}[plain.dtype]
    return float((errors(result, reference) / (tolerance * (1 + reference.abs()))).max())


def _name_sides(implementation: str | CpuBackend | Function) -> tuple[str, str]:
    """What a failure calls the JAX side, and what the table does."""
    if isinstance(implementation, Function):
        return implementation.name, implementation.name
    if isinstance(implementation, CpuBackend):
        return "jax_kv", f"cpu ({implementation.instruction_set})"
    return "jax_kv", implementation


@dataclass
class Judge:
    """Compares the JAX side and the provider with a float64 reference, and keeps the table's figures."""

    provider: Provider
    cases: list[Comparison] = field(default_factory=list)

    def compare(
        self,
        level: str,
        implementation: str | CpuBackend | Function,
        dtype: torch.dtype,
        ours: Callable[[], Results],
        theirs: Callable[[Provider, torch.dtype], Results],
        *,
        rules: Mapping[str, Rule] | None = None,
        factor: int = 3,
        uses_provider: bool = True,
    ) -> None:
        """Each result is held to its entry in `rules`, or else to flash-attn's rule with `factor`.

        `level` names the comparison's line in the closing table.
        """
        subject, backend = _name_sides(implementation)
        maths = get_provider("maths", device())
        with full_precision(dtype), one_torch_thread(), torch.no_grad():
            reference, plain = theirs(maths, torch.float64), theirs(maths, dtype)
            provided, source = plain, self.provider.name if uses_provider else "torch SDPA"
            if uses_provider and self.provider.name != maths.name:
                try:
                    provided = theirs(self.provider, dtype)
                except ProviderLacksError as error:
                    source = f"maths ({source} lacks {error.feature})"

        def shares(results: Results) -> dict[str, float]:
            return {
                name: (rules or {}).get(name, flash_rule(factor))(result, reference[name], plain[name])
                for name, result in results.items()
            }

        provider_shares = shares(provided)
        # Until its results are in, the case stands as failed, so that the table counts an error too.
        self.cases.append(Comparison(level, source, backend, math.inf, max(provider_shares.values())))
        try:
            with full_precision(dtype), one_torch_thread(), torch.no_grad():
                results = ours()
        except DeclinedError:
            self.cases.pop()
            raise
        if results.keys() != reference.keys():
            raise ParityError(f"{subject} gave {list(results)}, but torch gave {list(reference)}.")
        sides = {subject: shares(results), source: provider_shares}
        self.cases[-1] = self.cases[-1]._replace(share=max(sides[subject].values()))
        if beyond := [
            f"{side}: the error in {name!r} is {share:.3g} times its bound"
            for side, by_name in sides.items()
            for name, share in by_name.items()
            if share > 1
        ]:
            raise ParityError("\n".join(beyond))
