"""A cache in a file: the format, and copying the live tokens between the devices and the disk."""
