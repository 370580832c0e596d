"""What the Flax layers and the decoder share: the attention layer less its parameters, and RoPE."""
