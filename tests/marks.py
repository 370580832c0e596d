"""Cases of `parametrize` that `make test` leaves to CI. `pyproject.toml` defines the markers."""

import pytest


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def only(kept, values):
    """The `values` of one parameter, of which `make test` runs only those in `kept`."""
    assert all(value in values for value in kept)
    return [value if value in kept else exhaustive(value) for value in values]
