name: GPU parity

# The runner is your own machine, so pull requests do not start this. docs/parity.md says how to set one up.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  parity:
    name: Parity with flash-attn
    # Without a runner the job would wait in the queue for a day.
    if: ${{ vars.GPU_PYTHON != '' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    env:
      PYTHON: ${{ vars.GPU_PYTHON }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Smoke launches, parity, the kernel's tests and the benchmarks
        run: make gpu-check ARGS="--require-flash-attn --seconds=1800"
      # The runner's packages are not pinned, so their warnings are no failure.
      - name: Parity over the full grid
        run: >-
          "$PYTHON" -m pytest parity_tests -m "not download"
          --require-gpu --require-flash-attn --grid=full -Wdefault
      - name: Show the report
        if: ${{ !cancelled() }}
        run: cat reports/gpu-check/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: parity-gpu
          path: reports/
