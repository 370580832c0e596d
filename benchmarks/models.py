"""Pretrained models: generation beside transformers, and what a quantised cache does to perplexity."""

import functools
import pydoc_data.topics
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np
import torch
import transformers

import jax_kv
from benchmarks.timing import Race, Target, Wanted, interleave
from benchmarks.workload import PYTHIA, SMOLLM2

_NEW_TOKENS = 33  # The first comes from the prefill.


@functools.cache
def prose(checkpoint: str = SMOLLM2) -> list[int]:
    """Chapters of the Python language reference, which come with every Python."""
    text = " ".join(
        " ".join(pydoc_data.topics.topics[name].split()) for name in ("objects", "execmodel", "types")
    )
    return jax_kv.load_tokenizer(checkpoint).encode(text)


class _Clock:
    """A streamer for transformers. It is given the prompt first, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def generation(repeats: int, wanted: Wanted) -> Iterator[Race]:
    """The three races share their set-up, so all three run if any is wanted."""
    races = "a decode step of batch 1", "prefill of 2,048 tokens", "a decode step of batch 8"
    one, prefill, eight = titles = [f"SmolLM2-135M, float32, {race}" for race in races]
    if not any(map(wanted, titles)):
        return
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = jax_kv.load_model(SMOLLM2, dtype="float32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(device)

    def ours(prompts: list[list[int]]) -> tuple[list, np.ndarray]:
        start = time.perf_counter()
        with jax.default_matmul_precision("highest"):
            steps = jax_kv.stream(model, prompts, max_new_tokens=_NEW_TOKENS, stop_tokens=())
            times = [time.perf_counter() for _ in steps]
        return steps.result().tokens, np.array(times) - start

    def theirs(prompts: list[list[int]]) -> tuple[list, np.ndarray]:
        start, clock, ids = time.perf_counter(), _Clock(), torch.tensor(prompts, device=device)
        options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "eos_token_id": None, "streamer": clock}
        out = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return out[:, ids.shape[1] :].tolist(), np.array(clock.times) - start

    disputes: list[str] = []

    def judged(title: str, seconds: dict[str, float], targets: list[Target]) -> Race:
        return Race(title, seconds, targets, failed=bool(disputes), notes=list(disputes))

    def timings(batch: int, lengths: tuple[int, ...]) -> dict[str, list[np.ndarray]]:
        """When each token came, for prompts of each length. All contestants take turns in one race."""
        contestants = {}
        for length in lengths:
            prompts = [prose()[row * length : (row + 1) * length] for row in range(batch)]
            if ours(prompts)[0] != theirs(prompts)[0]:
                disputes.append(f"jax_kv and transformers disagree after {batch} prompts of {length} tokens.")
            contestants[f"jax_kv after {length:,}"] = functools.partial(ours, prompts)
            contestants[f"transformers after {length:,}"] = functools.partial(theirs, prompts)
        return {name: [at for _, at in runs] for name, runs in interleave(contestants, repeats).items()}

    def a_step(times: dict[str, list[np.ndarray]]) -> dict[str, float]:
        return {name: statistics.median(np.diff(at).mean() for at in runs) for name, runs in times.items()}

    def ahead(length: str, speedup: float) -> Target:
        return Target(f"transformers after {length}", f"jax_kv after {length}", least=speedup)

    times = timings(1, (16, 2048))
    targets = [
        Target("jax_kv after 2,048", "jax_kv after 16", most=1.25),
        ahead("16", 2.2),
        ahead("2,048", 1.6),
    ]
    yield judged(one, a_step(times), targets)
    first = {
        name: statistics.median(at[0] for at in times[f"{name} after 2,048"])
        for name in ("jax_kv", "transformers")
    }
    targets = [Target("transformers", "jax_kv", least=1.2)]
    yield judged(prefill, first, targets)
    yield judged(eight, a_step(timings(8, (16,))), [ahead("16", 1.5)])


def perplexities(
    tokens: int, formats: tuple[str | None, ...] = (None, "int8", "fp8"), checkpoint: str = SMOLLM2
) -> dict[str, float]:
    """The float32 model's perplexity with each format of cache, in one prefill that reads keys as stored."""
    model, ids = jax_kv.load_model(checkpoint, dtype="float32"), np.array(prose(checkpoint)[: tokens + 1])

    def perplexity(quantize: str | None) -> float:
        logits, _ = model(ids[None, :-1], model.init_cache(1, tokens, quantize=quantize))
        return float(np.exp(-jax.nn.log_softmax(logits[0])[np.arange(tokens), ids[1:]].mean()))

    return {quantize or "unquantised": perplexity(quantize) for quantize in formats}


def perplexity_tables(wanted: Wanted) -> Iterator[tuple[str, dict[str, float]]]:
    """Each table's title and figures. Pythia is the hard case: its keys share a large offset."""
    for name, checkpoint, tokens in (("SmolLM2-135M", SMOLLM2, 2048), ("pythia-70m", PYTHIA, 512)):
        if wanted(title := f"Perplexity of {name} over {tokens:,} tokens"):
            yield title, perplexities(tokens, checkpoint=checkpoint)
