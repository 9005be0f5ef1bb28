name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install nox uv && nox -s newest
      - name: Fail if a torch has come out that the tables lack
        if: ${{ !cancelled() }}
        run: uv run --group tables scripts/refresh_builds.py && git diff --exit-code
