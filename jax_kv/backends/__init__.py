"""Attention over stored keys and values: arrays in, arrays out. No back end sees a `KVCache`."""
