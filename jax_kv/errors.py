"""The exceptions that callers may want to catch."""


class UnsupportedError(ValueError):
    """A back end, checkpoint or option that was asked for by name cannot be used."""


class CacheOverflowError(ValueError):
    """Tokens do not fit the cache. The cache that was passed is unchanged."""
