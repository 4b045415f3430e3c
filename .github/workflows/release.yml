name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  platform:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x64, runner: ubuntu-24.04, image: "node:20-bookworm" }
          # GCC 12 lacks SME, which ggml's newest Arm variants need.
          - { name: linux-arm64, runner: ubuntu-24.04-arm, image: "node:20-trixie" }
          - { name: linux-x64-musl, runner: ubuntu-24.04, image: "node:20-alpine" }
          - { name: darwin-arm64, runner: macos-15, settings: "GGML_METAL=ON GGML_CPU_ALL_VARIANTS=OFF" }
          - { name: win32-x64, runner: windows-2025 }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    steps:
      - if: contains(matrix.image, 'alpine')
        run: apk add build-base cmake git linux-headers tar
      - if: matrix.image && !contains(matrix.image, 'alpine')
        run: apt-get update && apt-get install -y cmake
      - uses: actions/checkout@v4
      - if: ${{ !matrix.image }}
        uses: actions/setup-node@v4
        with: { node-version: 20 }
      - run: npm ci --ignore-scripts
      - run: npm run prepare
      - run: npm run prebuilds -- ${{ matrix.settings }}
      - run: node dist/src/cli/main.js doctor
      - run: npx tsx scripts/release.ts platform
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.name }}", path: release/*.tgz }

  cuda:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:12.8.1-devel-ubuntu22.04
    steps:
      - run: apt-get update && apt-get install -y cmake git
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 20 }
      - run: npm ci --ignore-scripts
      - run: npm run prepare
      - run: npm run prebuilds -- GGML_CUDA=ON GGML_CPU_ALL_VARIANTS=OFF 'CMAKE_CUDA_ARCHITECTURES=75-virtual;80-real;86-real;89-real;90-real'
      - run: npx tsx scripts/release.ts cuda
      - uses: actions/upload-artifact@v4
        with: { name: cuda-linux-x64, path: release/*.tgz }

  publish:
    needs: [platform, cuda]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 24 }
      - uses: actions/download-artifact@v4
        with: { path: binaries, merge-multiple: true }
      - run: npm ci --ignore-scripts
      - run: npm run prepare
      - run: npx tsx scripts/release.ts main linux-x64 linux-arm64 linux-x64-musl darwin-arm64 win32-x64
      # The binaries go first, so that the main package never names one that is not there.
      - if: startsWith(github.ref, 'refs/tags/')
        run: for tarball in ./binaries/*.tgz ./release/*.tgz; do npm publish --access public "$tarball"; done
