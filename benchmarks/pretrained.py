"""The checkpoints that the benchmarks download, and a text for them to read."""

import functools
import pydoc_data.topics

import jax_kv

SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"


@functools.cache
def prose(checkpoint: str) -> list[int]:
    """The token ids of chapters of the Python language reference, which come with every Python."""
    text = " ".join(
        " ".join(pydoc_data.topics.topics[name].split()) for name in ("objects", "execmodel", "types")
    )
    return jax_kv.load_tokenizer(checkpoint).encode(text)
