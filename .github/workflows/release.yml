# A tag publishes; a manual run does everything else. npm can trust this workflow only for packages that exist, so the
# first release of each package needs the secret NPM_TOKEN. See docs/releasing.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  main:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 24 }
      - if: startsWith(github.ref, 'refs/tags/')
        run: test "v$(node -p 'require("./package.json").version')" = "$GITHUB_REF_NAME"
      - run: npm ci --ignore-scripts
      - run: npm run prepare
      - run: npx tsx scripts/release.ts main
      - uses: actions/upload-artifact@v4
        with: { name: main, path: release/*.tgz }

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # Debian 12 has the oldest C and C++ libraries that the docs promise, which the build checks.
          - { name: linux-x64, runner: ubuntu-24.04, image: "node:20-bookworm", apt: cmake ninja-build }
          - { name: linux-arm64, runner: ubuntu-24.04, conda: true }
          - { name: linux-x64-musl, runner: ubuntu-24.04, image: "node:20-alpine" }
          - { name: darwin-arm64, runner: macos-15, settings: GGML_METAL=ON GGML_CPU_ALL_VARIANTS=OFF }
          - { name: darwin-x64, runner: macos-15-intel, settings: GGML_METAL=OFF }
          - { name: win32-x64, runner: windows-2025 }
          - { name: win32-arm64, runner: windows-11-arm, settings: GGML_CPU_ALL_VARIANTS=OFF }
          - name: linux-x64
            gpu: cuda
            runner: ubuntu-24.04
            image: nvidia/cuda:12.8.1-devel-ubuntu22.04
            apt: cmake curl git ninja-build
            # ggml picks the architectures. Blackwell traps on kernels that were built for the oldest alone.
            settings: GGML_CUDA=ON GGML_CPU_ALL_VARIANTS=OFF
          - {
              name: linux-x64,
              gpu: vulkan,
              runner: ubuntu-22.04,
              conda: true,
              settings: GGML_VULKAN=ON GGML_CPU_ALL_VARIANTS=OFF,
            }
          - {
              name: win32-x64,
              gpu: vulkan,
              runner: windows-2025,
              conda: true,
              settings: GGML_VULKAN=ON GGML_CPU_ALL_VARIANTS=OFF,
            }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    steps:
      - if: contains(matrix.image, 'alpine')
        run: apk add bash build-base cmake curl git linux-headers tar
        shell: sh
      - if: matrix.apt
        run: apt-get update && apt-get install -y ${{ matrix.apt }}
      - uses: actions/checkout@v4
      - if: ${{ !startsWith(matrix.image, 'node:') }}
        uses: actions/setup-node@v4
        with: { node-version: 24 }
      - if: matrix.conda
        uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
      - if: matrix.gpu == 'vulkan'
        run: |
          micromamba create -y -p "$RUNNER_TEMP/vulkan" -c conda-forge shaderc libvulkan-headers libvulkan-loader spirv-headers 'spirv-tools>=2026.3'
          sdk="$RUNNER_TEMP/vulkan${{ runner.os == 'Windows' && '/Library' || '' }}"
          printf 'VULKAN_SDK=%s\nCMAKE_PREFIX_PATH=%s\n' "$sdk" "$sdk" >> "$GITHUB_ENV"
          echo "$sdk/bin" >> "$GITHUB_PATH"
      - run: npm ci --ignore-scripts
      - run: npm run prepare
      - run: npm run prebuilds -- --for ${{ matrix.name }} ${{ matrix.settings }}
      - run: npx tsx scripts/release.ts ${{ matrix.gpu || 'platform' }} --for ${{ matrix.name }}
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.gpu || 'platform' }}-${{ matrix.name }}", path: release/*.tgz }

  # Each package is installed from its tarball on a machine of its own kind, and chats with a tiny model.
  chat:
    needs: [main, build]
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x64, runner: ubuntu-22.04 }
          - { name: linux-arm64, runner: ubuntu-22.04-arm }
          - { name: linux-x64-musl, runner: ubuntu-24.04, image: "node:20-alpine" }
          - { name: darwin-arm64, runner: macos-15 }
          - { name: darwin-x64, runner: macos-15-intel }
          - { name: win32-x64, runner: windows-2025 }
          - { name: win32-arm64, runner: windows-11-arm }
          # These runners have no GPU, so the back end must say why it is idle and leave the work to the CPU.
          - { name: linux-x64, gpu: cuda, runner: ubuntu-22.04, expect: "Not in use +cuda" }
          - { name: win32-x64, gpu: vulkan, runner: windows-2025, expect: "[Vv]ulkan" }
          # Mesa's software device stands in for one.
          - { name: linux-x64, gpu: vulkan, runner: ubuntu-24.04, expect: "Device +Vulkan" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    env:
      KVCHAT_EXPECT: ${{ matrix.expect }}
      # The Mac runners' virtual GPU lacks what ggml's Metal kernels need.
      GGML_METAL_DEVICES: 0
    steps:
      - if: contains(matrix.image, 'alpine')
        run: apk add bash curl git tar
        shell: sh
      - if: matrix.gpu == 'vulkan' && runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers && printf 'GGML_VK_VISIBLE_DEVICES=0\nGGML_VK_DISABLE_COOPMAT=1\n' >> "$GITHUB_ENV"
      - uses: actions/checkout@v4
      - if: ${{ !matrix.image }}
        uses: actions/setup-node@v4
        with: { node-version: 24 }
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
          pattern: "{main,platform-${{ matrix.name }},${{ matrix.gpu || 'platform' }}-${{ matrix.name }}}"
      - run: npm ci --ignore-scripts
      - run: npm run check:release

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: chat
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/setup-node@v4
        with: { node-version: 24, registry-url: "https://registry.npmjs.org" }
      - uses: actions/download-artifact@v4
        with: { path: release, merge-multiple: true }
      # The binaries go first, so that the main package never names one that is not there. A rerun skips what is out.
      - run: |
          for tarball in ./release/kvchat-[a-z]*.tgz ./release/kvchat-[0-9]*.tgz; do
            name=$(tar -xzOf "$tarball" package/package.json | jq -r '.name + "@" + .version')
            [ -n "$(npm view "$name" version 2>/dev/null)" ] || npm publish --access public --provenance "$tarball"
          done
        env:
          NODE_AUTH_TOKEN: ${{ secrets.NPM_TOKEN }}
