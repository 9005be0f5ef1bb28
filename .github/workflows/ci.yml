name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    # One runner for each lane: together they would not fit on its disk.
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        session: [lint, quick, torch-2.1, torch-2.6, torch-2.8, torch-2.16, thorough, wine]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.11
            3.12
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba/micromamba
          init-shell: none
      - run: PATH="$PATH:$RUNNER_TEMP/micromamba" .ci/run -s ${{ matrix.session }}

  windows:
    # The Wine lane's tests. Here they also meet a real MSVC, which is installed but not on PATH.
    runs-on: windows-2022
    timeout-minutes: 30
    steps:
      - name: Keep the files' own line endings
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --editable . --requirement tests/windows/requirements.txt
      - run: python -m pytest -q -n auto --dist loadgroup "@tests/windows/selection.txt"
