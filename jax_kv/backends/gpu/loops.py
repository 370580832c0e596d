"""The names by which `paging.py` imports the loops of `warp/warp.py`."""

from jax_kv.backends.gpu.warp import warp

each_marked = warp.fold_marked
picked = warp.pick
take_turns = warp.share_tasks
