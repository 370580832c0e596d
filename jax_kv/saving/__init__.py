"""A cache in a file: its format, and the way of its live tokens between the devices and the disk."""
