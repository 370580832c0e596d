"""What attention computes, and the functions that users call for it.

`visibility`, `scoring`, `step` and `flash_cache` define attention, and the back ends build on them.
The other modules check a user's call, and hand it to a back end.
"""
