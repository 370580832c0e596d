"""A Llama with random weights: a checkpoint for `load_model`, and its decode step in PyTorch."""

import json
import pathlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

_EPSILON, _THETA = 1e-5, 500_000.0


class Llama:
    def __init__(
        self, device: str, *, layers: int, heads: int, kv_heads: int, dim: int, inner: int, vocab: int
    ) -> None:
        self.layers, self.heads, self.kv_heads, self.dim = layers, heads, kv_heads, dim
        self.inner, self.vocab = inner, vocab
        width, generator = heads * dim, torch.Generator(device).manual_seed(0)

        def matrix(outputs: int, inputs: int) -> Tensor:
            return (torch.randn(outputs, inputs, generator=generator, device=device) / inputs**0.5).bfloat16()

        self.embedding = matrix(vocab, width)
        # The query, key and value projections are fused, and so are the MLP's gate and up projections.
        shapes = ((heads + 2 * kv_heads) * dim, width), (width, width), (2 * inner, width), (width, inner)
        self.blocks = [[matrix(*shape) for shape in shapes] for _ in range(layers)]
        for qkv, *_ in self.blocks:
            qkv[:width] *= 2  # Attention sharp enough to show in the logits.

    def save(self, folder: pathlib.Path) -> None:
        width = self.heads * self.dim
        ones = self.embedding.new_ones(width)
        tensors = {"embed_tokens": self.embedding, "norm": ones}
        for layer, (qkv, out, gate_up, down) in enumerate(self.blocks):
            names = [f"self_attn.{x}_proj" for x in "qkvo"] + [
                f"mlp.{x}_proj" for x in ("gate", "up", "down")
            ]
            names += ["input_layernorm", "post_attention_layernorm"]
            heads = qkv.split([width, *[self.kv_heads * self.dim] * 2])
            parts = *heads, out, *gate_up.chunk(2), down, ones, ones
            tensors |= {f"layers.{layer}.{name}": part for name, part in zip(names, parts, strict=True)}
        on_host = {f"model.{name}.weight": x.to("cpu", copy=True) for name, x in tensors.items()}
        save_file(on_host, folder / "model.safetensors")
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_size": width,
            "intermediate_size": self.inner,
            "vocab_size": self.vocab,
            "max_position_embeddings": 2**17,
            "rms_norm_eps": _EPSILON,
            "rope_theta": _THETA,
            "tie_word_embeddings": True,
        }
        (folder / "config.json").write_text(json.dumps(config))

    def decode_step(self, batch: int, sequence: Tensor) -> Callable[[Tensor], Tensor]:
        """From tokens `[B]` to logits, in the dtype of `sequence`: keys and values `[2, length, K, D]`.

        Every row and layer starts with that sequence, and the step writes its own token over the last.
        """
        dtype, position = sequence.dtype, sequence.shape[1] - 1
        caches = sequence.transpose(1, 2)[None, :, None].repeat(self.layers, 1, batch, 1, 1, 1)
        angles = position * _THETA ** (-torch.arange(0, self.dim, 2, device=sequence.device) / self.dim)
        cos, sin = angles.cos().repeat(2).to(dtype), torch.cat([-angles.sin(), angles.sin()]).to(dtype)
        scale = sequence.new_ones(self.heads * self.dim)

        def project(x: Tensor, weight: Tensor) -> Tensor:
            return F.linear(F.rms_norm(x, scale.shape, scale, _EPSILON), weight.to(dtype))

        def step(tokens: Tensor) -> Tensor:
            x = self.embedding[tokens].to(dtype)
            for (qkv, out, gate_up, down), (keys, values) in zip(self.blocks, caches, strict=True):
                heads = project(x, qkv).view(batch, -1, self.dim)
                rotated, values[:, :, position] = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
                rotated = torch.addcmul(rotated * cos, rotated.roll(self.dim // 2, -1), sin)
                keys[:, :, position] = rotated[:, self.heads :]
                # The query heads that share a key/value head are passed as that head's tokens.
                query = rotated[:, : self.heads].unflatten(1, (self.kv_heads, -1))
                attended = F.scaled_dot_product_attention(query, keys, values).reshape(batch, -1)
                x = torch.addmm(x, attended, out.to(dtype).T)
                gate, up = project(x, gate_up).chunk(2, -1)
                x = torch.addmm(x, F.silu(gate) * up, down.to(dtype).T)
            return project(x, self.embedding)

        return step
