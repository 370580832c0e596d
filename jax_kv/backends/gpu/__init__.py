"""Attention on NVIDIA cards, in Pallas Mosaic GPU. `docs/kernel.md` has the design and how it is tested.

Words:

- A *group* is one key/value head of one row, with the queries that share it. They are numbered token by
  token, and head by head within a token.
- A *tile* is the keys that a warp multiplies at once, and a *query tile* is the queries. A tile is made of
  *pieces* of 16 keys, none of which crosses the end of a page.
- A *stage* is the shared memory that holds one tile's keys (*plane* 0) and values (plane 1).
- A *team* is the warps that share stages: one alone, or all those of a block.
- A *split* is a run of tiles that one team takes. Its result for one group is a *partial*.

Files:

- `backend` is the entry. It asks `support` whether the card and JAX will do, and `tiles` whether the call
  will. Those three load on any JAX. The rest need a recent Mosaic, so `backend` imports them late.
- `launch` attends to stored keys: by `decode` (after `schedule`), or by `prefill` or `prefill_hopper`
  (after `plan`), and then `merge`. These share `problem` (the operands), `reader` (a warp's view of them),
  `team`, `pipeline` (copies and products), `rotary` and `softmax`.
- `step` runs a whole step on a `KVCache`, with `admission`, `paging` and `encode`. `flash` does so on
  flash-attn's arrays. `append` stores a chunk that decode does not, by `write`, and `move` serves
  `KVCache.keep`.
- `warp/` has the primitives that all the bodies are written in. `warp/kernel.py` explains their types.
"""
