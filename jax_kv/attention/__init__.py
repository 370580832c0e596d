"""The attention functions that users call. They join a cache to a back end."""
