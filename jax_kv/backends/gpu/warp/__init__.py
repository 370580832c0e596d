"""Primitives for warps that work alone.

Pallas has `cp.async` and the tensor-core products, but its arrays belong to a warpgroup of four warps, and
its copies take slices. Decode wants each warp to gather its own keys at its own pace. So a body here is
`jax.numpy` for one warp, and whatever touches memory or another lane is a primitive in inline PTX.

`kernel` describes a kernel, and `card` or `interpreter` launches it. On a card, the body is given a `warp`,
whose registers are in `lanes`, its shared memory in `shared`, and its products in `mma` and `wgmma`.

To add a primitive:

1. Write a method that passes `ptx.inline` a function `emit`, each operand with its layout, and the result's
   shape, dtype and layout. `emit` runs during lowering, on one thread's registers, and issues instructions
   by `ptx.asm`. `Lanes.cumsum` is a short example.
2. Give the class's counterpart in `interpreter` the same method, in plain JAX.
3. List any new name from Mosaic in `support.PARTS`, and teach any new instruction to `tests/ptxsim`.
"""
