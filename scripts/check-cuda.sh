#!/usr/bin/env bash
# On a machine with an NVIDIA GPU and the CUDA toolkit: builds for that GPU alone, then runs the
# cache-equivalence and snapshot tests, and four benchmarks beside a CUDA llama-server.
set -euo pipefail
cd "$(dirname "$0")/.."

npm run setup
node dist/src/cli/main.js build --gpu cuda
node dist/src/cli/main.js doctor | tee /dev/stderr | grep 'Device *CUDA' >/dev/null

# GPU kernels accumulate in half precision, so their rounding is coarser.
KVCHAT_TEST_TOLERANCE=0.02 npx vitest run test/kv

export KVCHAT_STOCK_OPTIONS="-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native"
npm run bench -- warm crowd concurrent persist --only '^(kvchat|llama-server)$' "$@"
