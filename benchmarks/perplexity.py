"""What a quantised cache does to the perplexity of pretrained models."""

from collections.abc import Iterator

import jax
import numpy as np

import jax_kv
from benchmarks.pretrained import PYTHIA, SMOLLM2, prose
from benchmarks.race import Wanted


def perplexities(
    tokens: int, formats: tuple[str | None, ...] = (None, "int8", "fp8"), checkpoint: str = SMOLLM2
) -> dict[str, float]:
    """The float32 model's perplexity with each format of cache, in one prefill that reads keys as stored."""
    model, ids = jax_kv.load_model(checkpoint, dtype="float32"), np.array(prose(checkpoint)[: tokens + 1])

    def perplexity(quantize: str | None) -> float:
        logits, _ = model(ids[None, :-1], model.init_cache(1, tokens, quantize=quantize))
        return float(np.exp(-jax.nn.log_softmax(logits[0])[np.arange(tokens), ids[1:]].mean()))

    return {quantize or "unquantised": perplexity(quantize) for quantize in formats}


def tables(wanted: Wanted) -> Iterator[tuple[str, dict[str, float]]]:
    """Each table's title and figures. Pythia is the hard case: its keys share a large offset."""
    for name, checkpoint, tokens in (("SmolLM2-135M", SMOLLM2, 2048), ("pythia-70m", PYTHIA, 512)):
        if wanted(title := f"Perplexity of {name} over {tokens:,} tokens"):
            yield title, perplexities(tokens, checkpoint=checkpoint)
