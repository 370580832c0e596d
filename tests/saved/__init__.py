"""Files that releases have saved, which every later release must open. Never rewrite or remove one."""
