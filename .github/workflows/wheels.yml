name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [CMakeLists.txt, pyproject.toml, "jax_kv/backends/cpu/**", .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-14] # The systems that JAX has wheels for, but Windows.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # pyproject.toml has the settings. Each wheel must pass the CPU kernel's tests.
      - uses: pypa/cibuildwheel@v4.4.0
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: wheelhouse/*.whl
