name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: lint types layers install torch_example serving }
          - { python: "3.11", sessions: cuda cuda12 cann }
          - { python: "3.10", sessions: matrix-3.10 }
          - { python: "3.11", sessions: matrix-3.11 }
          - { python: "3.12", sessions: matrix-3.12 }
          - { python: "3.13", sessions: matrix-3.13 }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone's URL
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install --yes gcc-aarch64-linux-gnu qemu-user
      - run: pip install 'nox[uv]'
      - run: nox --sessions ${{ matrix.sessions }}
        env:
          RUNTIME_CORE_TEST_EVERYTHING: "1" # no other run has CANN's full sweep, or joins a Ray cluster
