# Calls the scripts that anyone can run. actionlint accepts it, but it has not been run on GitHub yet.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        host: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.host }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # torch's wheels and several build folders need more room than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # As root, since tests make network namespaces, and the script installs the programs that they run against.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/portable --package allhands --package allhands-transport --lib --test api

  wheels:
    strategy:
      matrix:
        include:
          - host: ubuntu-24.04
            products: sdist x86_64
          - host: ubuntu-24.04-arm
            products: aarch64
    runs-on: ${{ matrix.host }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: .ci/wheels ${{ matrix.products }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.host }}
          path: dist/
          if-no-files-found: error
