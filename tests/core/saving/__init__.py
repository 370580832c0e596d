"""`save_cache` and `load_cache`."""
