"""KV-cache attention for JAX."""
