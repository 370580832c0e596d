"""Speculative decoding with a tree of drafts, as in SpecInfer, Medusa and EAGLE.

A cheap model drafts a tree of continuations. The real model scores the whole tree in one step, in which
`chunk_mask` lets each node see only its ancestors, and so puts it at the position of its depth. `keep` then
commits the branch that the real model agrees with. The text is that of greedy decoding, whatever the draft.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from small_model import Model

import jax_kv

CAPACITY = 128

# A node is named by the draft's choices on the way to it: (1, 0) is its second choice, and then its first.
# The root, (), is the last token of the text so far. Parents come before their children.
NODES = [(), (0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0), (0, 0, 1), (0, 1, 0)]
PARENT = np.array([NODES.index(node[:-1]) for node in NODES[1:]])
CHOICE = np.array([node[-1] for node in NODES[1:]])
SEES = np.array([[node[: len(other)] == other for other in NODES] for node in NODES])  # Itself and ancestors.
DEPTH = max(map(len, NODES))


@jax.jit(donate_argnames="cache")
def prefill(model, cache, prompt):
    logits, cache = model(prompt[None], cache)
    return logits[0, -1].argmax(), cache


def draft_tree(draft, cache, root):
    """Gives the token of each node, and the draft's cache with the whole tree in it."""

    def grow(_, carry):  # Each pass settles one more level of the tree.
        tree, cache = carry
        logits, cache = draft(tree[None], cache, chunk_mask=SEES[None])
        _, choices = jax.lax.top_k(logits[0], CHOICE.max() + 1)
        return tree.at[1:].set(choices[PARENT, CHOICE]), cache.rewind(len(NODES))

    tree = jnp.full(len(NODES), root)
    tree, cache = jax.lax.fori_loop(0, DEPTH, grow, (tree, cache))
    _, cache = draft(tree[None], cache, chunk_mask=SEES[None])
    return tree, cache


@jax.jit(donate_argnames=("cache", "draft_cache"))
def speculate(model, draft, cache, draft_cache, root):
    """Gives the model's token after each node, the accepted nodes, and both caches with only those added."""
    tree, draft_cache = draft_tree(draft, draft_cache, root)
    logits, cache = model(tree[None], cache, chunk_mask=SEES[None])
    wanted = logits[0].argmax(-1)
    wrong = jnp.insert(tree[1:] != wanted[PARENT], 0, False)
    accepted = ~(SEES & wrong).any(-1)  # Siblings' tokens differ, so these form one branch.
    return wanted, accepted, cache.keep(accepted[None]), draft_cache.keep(accepted[None])


def generate(model, draft, prompt, count):
    """Gives `count` new tokens, and the last node of the branch that each step accepted."""
    first, cache = prefill(model, model.init_cache(1, CAPACITY), np.array(prompt))
    _, draft_cache = prefill(draft, draft.init_cache(1, CAPACITY), np.array(prompt))
    tokens = [int(first)]
    branches = []
    while len(tokens) < count:
        wanted, accepted, cache, draft_cache = speculate(model, draft, cache, draft_cache, tokens[-1])
        if cache.overflowed.any():
            raise jax_kv.CacheOverflowError(f"The text and a tree must fit in {CAPACITY} tokens.")
        branch = np.flatnonzero(accepted)
        tokens += np.asarray(wanted)[branch].tolist()  # The accepted drafts, then one token of the model's.
        branches.append(NODES[branch[-1]])
    return tokens[:count], branches


def main():
    model = Model(nnx.Rngs(0))
    draft = jax.tree.map(lambda weight: jnp.round(weight * 6) / 6, model)  # A stand-in for a small model.
    tokens, branches = generate(model, draft, [3, 1, 4, 1, 5, 9], 40)
    print(f"{len(tokens)} tokens from {len(branches)} steps of the model after the prompt: {tokens}")
    print("The accepted branches:", *branches)


if __name__ == "__main__":
    main()
