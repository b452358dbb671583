# Builds a wheel of the binary for each system. A tag such as v0.2.0 also publishes them on PyPI,
# where this workflow must be a trusted publisher.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          rust-toolchain: stable
          args: --release --strip --out wheels
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the wheel, and run it
        run: |
          pip install --no-index wheels/*.whl
          pipe check pipelines/*.toml
      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: test "$(pipe --version)" = "pipe ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: wheels

  publish:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
