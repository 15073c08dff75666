name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

env:
  LANEWISE_TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  test:
    name: ${{ matrix.run }} on ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", run: .ci/run }
          - { python: "3.12", run: ./nox -s tests }
          - { python: "3.13", run: ./nox -s tests }
          - { python: "3.11", run: ./nox -s compatibility -- oldest-jax --tests }
          # These two take PyPI's torch: a GPU's build has private names that the CPU's lacks.
          - { python: "3.11", run: ./nox -s compatibility -- oldest --torch-index= --tests }
          - { python: "3.13", run: ./nox -s compatibility -- newest --torch-index= --tests }
          - { python: "3.11", run: ./nox -s oldest_triton }
          - { python: "3.11", run: ./nox -s simulate -- --target gfx90a }
          - { python: "3.11", run: ./nox -s simulate -- --target gfx950 }
          - { python: "3.11", run: ./nox -s dist }
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # The last is the default. The others are for `compatibility`.
          python-version: |
            3.10
            3.12
            ${{ matrix.python }}
          cache: pip
          cache-dependency-path: ci/requirements/*.txt
      - run: ${{ matrix.run }}
