name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.10.*", "torch==2.11.*", "torch"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" -e ".[test]"
      - run: pytest -n 2

  metal:
    runs-on: macos-15
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.13.0", "torch"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" -e ".[test]"
      - name: Check that Metal is there, or the simulator would take its place
        run: python -c "import torch; assert torch.backends.mps.is_available()"
      - run: dispatchguard doctor
      - run: pytest
      - if: ${{ !cancelled() }}
        run: dispatchguard probe --dtypes float32 --output found.toml
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: probe-${{ strategy.job-index }}
          path: found.toml
