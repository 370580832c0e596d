"""What the Flax layers and the decoder share: the attention layer without its parameters, and RoPE."""
