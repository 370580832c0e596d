name: Newest JAX

# The GPU kernels use parts of Mosaic that any release may change, so `implementation=None` takes them only on
# tested versions. This tries the newest one. docs/kernel.md says what to do when it passes on a new release.
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  kernels:
    name: Compile and emulate the GPU kernels
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x" # New releases of JAX drop old Pythons.
      - name: Install
        run: |
          python -m venv .venv-newest
          .venv-newest/bin/pip install --editable . pytest pytest-timeout pytest-xdist
          # A step of its own, so that a bound in pyproject.toml does not hold JAX back.
          .venv-newest/bin/pip install --upgrade jax jaxlib jax-cuda13-plugin nvidia-cuda-nvcc
          .venv-newest/bin/pip freeze | grep -i '^jax' | tee -a "$GITHUB_STEP_SUMMARY"
      # The tests' programs take the kernels on any version. The two batches with models are left out, since
      # Flax may trail JAX.
      - name: Test
        run: >-
          scripts/run-tests .venv-newest tests/kernel/test_compiled.py tests/kernel/test_emulated.py
          -m "not repeated" -k "(test_compiles and h100 and not (model or x64)) or smoke or matches_the_oracle"
