name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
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

  slow:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch==2.13.0 -e ".[test,models]"
      - run: pytest -m slow -n 2

  # A virtual GPU that shares the machine's 7 GiB, so everything here runs in one process at a time.
  metal:
    runs-on: macos-15
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.13.0", "torch"]
    env:
      DISPATCHGUARD_CACHE: ${{ github.workspace }}/findings/cache
      PYTHONFAULTHANDLER: "1"
    defaults:
      run:
        shell: bash # with pipefail, so that `tee` hides no failure
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" -e ".[test,models]"
        timeout-minutes: 15
      - run: mkdir -p "$DISPATCHGUARD_CACHE"

      # Some images say that Metal is available and then fail every allocation.
      - name: Check that Metal computes, or the simulator would take its place
        id: metal
        timeout-minutes: 5
        run: |
          python - <<'END' 2>&1 | tee findings/device.txt
          import platform, torch
          print(torch.__version__, platform.platform())
          assert torch.backends.mps.is_available()
          ones = torch.ones(1024, 1024, device="mps")
          assert torch.equal((ones @ ones).cpu(), torch.full((1024, 1024), 1024.0))
          END

      # Each step below has its own limit and runs whatever the last one did, so that a hang loses no finding.
      - name: Doctor
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 5
        run: dispatchguard doctor 2>&1 | tee findings/doctor.txt

      # The tests have caches of their own, so the default checks keep only what these programs and the probe show them.
      - name: The example, with the default checks
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 5
        env:
          DISPATCHGUARD_REPORT: findings/example.json
        run: dispatchguard run examples/three_guards.py 2>&1 | tee findings/example.txt
      - name: Three models, with the default checks
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 15
        env:
          DISPATCHGUARD_REPORT: findings/models.json
        run: dispatchguard run .github/train_models.py 2>&1 | tee findings/models.txt

      # An abort in Metal ends one xdist worker and not the run. The test that holds 4 GiB gets a fresh process.
      - name: Quick tests
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 45
        run: >-
          pytest -n 1 --max-worker-restart 50 -o faulthandler_timeout=300 --junitxml findings/tests.xml
          -k "not big_byte_buffer and not eight_threads"
      # Only Metal can show whether holding the GIL keeps threads from its one command encoder.
      - name: The threaded stress test
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 15
        run: pytest tests/intercept/test_stress.py -rs --junitxml findings/thread-tests.xml -k eight_threads
      - name: The test that needs the most memory
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 10
        run: pytest tests/end_to_end/test_oversize.py --junitxml findings/memory-tests.xml -k big_byte_buffer

      # It saves its findings as they come, so a run that is cut short still leaves them.
      - name: Probe
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 60
        run: >-
          dispatchguard probe --dtypes float32 --samples 20 --workers 1 --output findings/probe.toml 2>&1
          | tee findings/probe.txt
      - name: Save what the default checks found
        if: ${{ !cancelled() && steps.metal.outcome == 'success' }}
        timeout-minutes: 5
        run: dispatchguard cache --save findings/default-checks.toml

      - name: Slow tests
        if: >-
          ${{ !cancelled() && steps.metal.outcome == 'success'
          && (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') }}
        timeout-minutes: 120
        run: pytest -m slow -n 1 --max-worker-restart 50 --junitxml findings/slow-tests.xml

      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: metal-findings-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: findings
