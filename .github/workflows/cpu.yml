name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # .ci/run says what each checks.
        stage: [lint, tests, install, arm, oldest-python, sanitizers, oldest-kernel]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
      - uses: actions/cache@v4
        if: ${{ matrix.stage == 'tests' || matrix.stage == 'install' }}
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.stage }}-${{ hashFiles('pyproject.toml') }}
      - run: .ci/run ${{ matrix.stage }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && matrix.stage == 'tests' }}
        with:
          name: parity-cpu
          path: reports/parity.json
          if-no-files-found: ignore
