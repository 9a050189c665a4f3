# Builds and checks the wheels, and keeps them with the run. It publishes nothing.
name: Wheels

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.arch }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    container:
      image: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
      options: --init
    steps:
      - uses: actions/checkout@v5
      - run: make wheel
      - run: .ci/check-wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error
