"""One draw of a token for each row, as data that every sampler is given, and what its tokens must satisfy."""

import dataclasses
import functools

import numpy as np

_ROUNDING = 1e-4  # A share of the probability, by which a float32 sum may misplace top-p's cut.


@dataclasses.dataclass(frozen=True)
class Draw:
    rows: int
    top_k: int | None = None
    top_p: float | None = None
    temperature: float = 0.8
    vocab: int = 128_256

    @property
    def title(self) -> str:
        filters = [f"top-{name} {value}" for name, value in (("k", self.top_k), ("p", self.top_p)) if value]
        rows = "1 row" if self.rows == 1 else f"{self.rows} rows"
        return f"Sampling {rows} of {self.vocab:,} logits, {' and '.join(filters)}"

    @property
    def settings(self) -> dict:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    @functools.cached_property
    def logits(self) -> np.ndarray:
        return 2 * np.random.default_rng(0).standard_normal((self.rows, self.vocab), np.float32)

    def check(self, name: str, tokens: np.ndarray) -> None:
        """Each of the `[draws, B]` tokens must pass the filters, and they must spread as they should."""
        quantiles = []
        by_row = np.reshape(tokens, (-1, self.rows)).T
        for logits, drawn in zip(self.logits.astype(float), by_row, strict=True):
            best = np.argsort(-logits, kind="stable")[: self.top_k]
            weights = np.exp((logits[best] - logits.max()) / self.temperature)
            before = np.cumsum(weights) - weights
            kept = before < ((self.top_p or 1) + _ROUNDING) * weights.sum()
            middles = dict(zip(best[kept], (before + weights / 2)[kept] / weights[kept].sum(), strict=True))
            if outside := set(drawn.tolist()) - middles.keys():
                raise AssertionError(f"{name} drew {sorted(outside)}, which the filters forbid, on {self}.")
            quantiles += [middles[token] for token in drawn]
        # True draws have a mean quantile of a half, and a variance of at most a twelfth.
        if abs(np.mean(quantiles) - 0.5) > 5 / np.sqrt(12 * len(quantiles)):
            raise AssertionError(
                f"{name}'s draws have a mean quantile of {np.mean(quantiles):.2f} on {self}."
            )
