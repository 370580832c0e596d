"""What the kernels run on: a warp of a card, in inline PTX, or the interpreter's warp, in plain JAX."""
