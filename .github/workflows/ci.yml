name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: debian:12 # test-drivers and test-windows take their parts from its archive
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -y -qq bzip2 ca-certificates git make python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: bash .ci/run

  # Metal on macOS, and Direct3D 12's software adapter on Windows.
  other:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[test]"
      - run: gpuffn doctor
      - run: python -m pytest -q -n 2 --dist loadfile tests/kernels tests/runtime tests/llm
