"""Which of a checkpoint's tensors each parameter is read from, and how it is split over a mesh."""

from jax_kv.models.checkpoint import Checkpoint, Fusion, WeightSpec
from jax_kv.models.config import Config
from jax_kv.models.placement import Placement

# The input axes of the attention's kernels. Every other matrix is `[outputs, inputs]`, as in the checkpoint.
_INPUT_AXES = {"query": (0,), "key": (0,), "value": (0,), "out": (0, 1)}


class TensorFinder:
    """Gives the `WeightSpec` for a parameter's path.

    Attributes:
        head: The name of the head's tensor, or None if the embedding is the head.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint, placement: Placement) -> None:
        self._config = config
        self._placement = placement
        self._names = config.family.names
        present = [root for root in self._names.roots if any(name.startswith(root) for name in checkpoint)]
        self._root = max(present, key=len, default="")
        embedding = f"{self._root}{self._names.embedding}.weight"
        self._embedding, self.head = _embedding_and_head(config, checkpoint, embedding)

    def find(self, path: tuple[str, ...], shape: tuple[int, ...]) -> WeightSpec:
        module, kind = path[-2:]
        columns = () if kind in ("bias", "scale") else _INPUT_AXES.get(module, (1,))
        sharding = self._placement.sharding(*self._split(module, kind))
        return WeightSpec(self._name(path), shape, sharding, columns, self._fusion(module))

    def _name(self, path: tuple[str, ...]) -> str:
        module, kind = path[-2:]
        if module in ("embedding", "head"):
            return self.head if module == "head" and self.head else self._embedding
        layer = f"layers.{path[1]}." if path[0] == "layers" else ""
        return f"{self._root}{layer}{getattr(self._names, module)}.{'bias' if kind == 'bias' else 'weight'}"

    def _split(self, module: str, kind: str) -> tuple[str | None, ...]:
        """The mesh axes of a parameter's leading axes.

        This is Megatron's tensor parallelism: `query`, `key`, `value`, `gate` and `up` are split by output,
        and `out` and `down` by input, so that attention and the MLP each need one all-reduce.
        """
        config = self._config
        placement = self._placement
        kv_heads = config.attention.num_kv_heads
        heads = placement.cached_heads(kv_heads) and placement.features(config.attention.num_heads)
        inner = placement.features(config.mlp_features)
        vocab = placement.features(config.vocab_size)
        kv = placement.features(kv_heads)
        kernels = {"query": (None, heads), "key": (None, kv), "value": (None, kv), "out": (heads,)}
        kernels |= {"gate": (inner,), "up": (inner,), "down": (None, inner)}
        kernels |= {"embedding": (vocab,), "head": (vocab,)}
        if kind == "bias":
            return () if module in ("out", "down") else kernels.get(module, ())[-1:]
        return kernels.get(module, ())

    def _fusion(self, module: str) -> Fusion:
        attention = self._config.attention
        names = self._names
        heads = {"query": attention.num_heads, "key": attention.num_kv_heads, "value": attention.num_kv_heads}
        rows = {
            part: attention.head_dim * (1 if names.fused_by_head else count) for part, count in heads.items()
        }
        rows |= dict.fromkeys(("gate", "up"), self._config.mlp_features)
        if module not in rows:
            return Fusion()
        sharing = [part for part in rows if getattr(names, part) == getattr(names, module)]
        sizes = [rows[part] for part in sharing]
        return Fusion(first=sum(sizes[: sharing.index(module)]), rows=rows[module], period=sum(sizes))


def _embedding_and_head(config: Config, checkpoint: Checkpoint, embedding: str) -> tuple[str, str | None]:
    """The names of the two tensors, with None for a head that is the embedding.

    As in transformers, a tied pair may be stored under either name or both. Tensors that differ are untied.
    """
    spellings = [f"{name}.weight" for name in config.family.names.heads]
    head = next((name for name in spellings if name in checkpoint), spellings[0])
    if not config.tied_head:
        return embedding, head
    if head in checkpoint:
        if embedding not in checkpoint:
            return head, None
        checkpoint.discard_if_copy(head, embedding)
    return embedding, head if head in checkpoint else None
