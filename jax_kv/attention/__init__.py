"""What attention computes, and the functions that users call for it.

- step.py is the step, and visibility.py and scoring.py say what it computes. The back ends build on these.
- attend.py checks a call on a `KVCache`, and runs the step: through sharded.py if the cache is on a mesh.
- flash_attn.py and varlen.py do so for flash-attn's functions, on their own arrays (flash_cache.py).
- train.py serves `cache=None`, and backward.py the gradients of `flash_attn_varlen_func`.
"""
