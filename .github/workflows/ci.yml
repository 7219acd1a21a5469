# Tests on each system, and builds the wheels and the sdist as artifacts. It publishes nothing.
# The linters, the sanitizers and the emulated GPU are in .ci/run.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash # which stops at the first failure on Windows too

jobs:
  c:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, cc: gcc, cxx: g++ }
          - { os: ubuntu-24.04-arm, cc: gcc, cxx: g++ }
          - { os: macos-latest, cc: clang, cxx: clang++ }
          - { os: macos-15-intel, cc: clang, cxx: clang++ }
          - { os: windows-latest, cc: clang-cl, cxx: clang-cl }
          - { os: windows-latest, cc: gcc, cxx: g++ }
    name: C, ${{ matrix.os }}, ${{ matrix.cc }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      CC: ${{ matrix.cc }}
      CXX: ${{ matrix.cxx }}
    steps:
      - uses: actions/checkout@v6
      - uses: ilammy/msvc-dev-cmd@v1
        if: matrix.cc == 'clang-cl'
      - run: cmake -S . -B build/c -G Ninja -DNORMKIT_TESTS=ON
      - run: cmake --build build/c
      - run: ctest --test-dir build/c --output-on-failure --no-tests=error

  python:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    name: Python, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: ilammy/msvc-dev-cmd@v1
        if: runner.os == 'Windows'
      - run: python -m pip install --no-cache-dir --no-compile -r requirements.txt
      - run: python -m pip install --no-deps .
      - run: python -m pytest -q -rfEs

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
    name: Wheels, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: ilammy/msvc-dev-cmd@v1
        if: runner.os == 'Windows'
      - run: pipx run cibuildwheel==4.4.0
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
