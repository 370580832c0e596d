"""Compiles `sample` and a step of `stream` for one absent GPU, and prints their counts as JSON.

python -m tests.kernel.sampling_programs h100 "top-p, 8 rows"
"""

import functools
import json
import sys
import tempfile

import jax
import jax.numpy as jnp

import jax_kv
from tests import hlo
from tests.checkpoints import write_checkpoint
from tests.kernel import absent_gpu
from tests.ptxsim import cards

VOCAB = 128_256


def sample(device, rows, top_k=None, top_p=True):
    """The temperature and `top_p` are arguments of the program, as they are in `generate`."""

    def draw(logits, key, temperature, share):
        return jax_kv.sample(
            logits, key, temperature=temperature, top_k=top_k, top_p=share if top_p else None
        )

    shapes = [
        ((rows, VOCAB), jnp.float32),
        ((2,), jnp.uint32),
        ((rows,), jnp.float32),
        ((rows,), jnp.float32),
    ]
    return absent_gpu.build(draw, [jax.ShapeDtypeStruct(*each) for each in shapes], device)


def stream_step(device):
    """What real streams run for a token: a greedy draw, a sampled draw, and the model, as one program."""
    from jax_kv.generation import advance

    with tempfile.TemporaryDirectory() as folder:
        config = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = jax_kv.load_model(write_checkpoint(folder, num_hidden_layers=1, **config), dtype=jnp.bfloat16)
    sampled = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "key": jax.random.key(0)}
    streams = [
        jax_kv.stream(model, [[1], [2]], max_new_tokens=8, **options)
        for options in ({}, sampled | {"repetition_penalty": 1.1})
    ]
    draws = [steps._draw.func.__wrapped__ for steps in streams]

    def step(weights, carries, constants):
        feed = functools.partial(advance.feed, streams[0]._programs.structure, weights)
        return [
            advance.advance(carry, functools.partial(draw, *fixed), feed)
            for carry, draw, fixed in zip(carries, draws, constants, strict=True)
        ]

    args = streams[0]._weights, [each._carry for each in streams], [each._draw.args for each in streams]
    jax.clear_caches()  # The model's trace chose its back end for the CPU.
    return absent_gpu.build(
        step, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args), device
    )


PROGRAMS = {
    **{
        f"{name}, {size}": functools.partial(sample, rows=rows, **options)
        for name, options in {"no filter": {"top_p": False}, "top-k": {"top_k": 50}, "top-p": {}}.items()
        for size, rows in {"8 rows": 8, "1 row": 1}.items()
    },
    "stream": stream_step,
}


def main(gpu, *names):
    jax.config.update("jax_enable_compilation_cache", False)
    [device] = cards.devices(cards.CARDS[gpu])
    reports = {}
    for name in names or PROGRAMS:
        build = PROGRAMS[name](device)
        reports[name] = {
            "launches": len(hlo.launches(build.hlo)),
            "sorts": any(operation == "sort" for operation, _ in hlo.operations(build.hlo)),
            "host_waits": hlo.host_waits(build.hlo),
            "thunks": build.thunks,
        }
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
