"""The cache: one pytree for plain, ring, paged, quantised and sharded storage.

A `KVCache` (cache.py) is a static `Spec` and a `State` of arrays. Its methods check their arguments, run a
compiled program on those two (programs.py), and raise for the rows that it refused (refusals.py).

- A write admits a `Chunk`'s rows (admission.py, pages.py), encodes its tokens (quantize.py) and stores them
  (storage.py).
- rows.py and keep.py edit what is stored, and stepping.py serves layers and models.
- writer.py has the parts of `append` and `keep` that a back end may take over.
- save.py copies the live tokens to the host (transfer.py) and writes them (file_format.py).
"""

from jax_kv.cache.cache import KVCache, spec_of, state_of
from jax_kv.cache.spec import CacheOptions

__all__ = ["CacheOptions", "KVCache", "spec_of", "state_of"]
