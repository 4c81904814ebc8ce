#!/usr/bin/env bash
# Packs FlashAttention-4 into dist/fa4.tar.xz, for an x86-64 machine with no network that already has
# Python 3.12, torch 2.11 for CUDA 13, cuda-bindings and einops. docs/qualification.md shows how to unpack it.
# Usage: scripts/pack_fa4.sh [PYTHON], where PYTHON has pip.
set -euo pipefail

python=${1:-python3}
root=$(dirname "$0")/..
archive=$root/dist/fa4.tar.xz
limit=$((60 * 1024 * 1024)) # Leaves room for the checkout in a transfer of 64 MiB.

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT

"$python" -m pip install --quiet --no-deps --no-compile --target "$staging/fa4" \
  --only-binary=:all: --python-version 3.12 --implementation cp \
  --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
  flash-attn-4==4.0.0b43 quack-kernels==0.6.5 apache-tvm-ffi==0.1.16 torch-c-dlpack-ext==0.1.5 \
  nvidia-cutlass-dsl{,-libs-base,-libs-core,-libs-cu13}==4.7.1

# The compiler's libraries repeat one another. Only one block with a dictionary this large finds that.
tar -C "$staging" --sort=name -cf - fa4 |
  xz --threads=1 --x86 --lzma2=preset=6,dict=256MiB >"$staging/fa4.tar.xz"

size=$(wc -c <"$staging/fa4.tar.xz")
if ((size > limit)); then
  echo "the archive takes $size bytes; the limit is $limit" >&2
  exit 1
fi
mkdir -p "$root/dist"
mv "$staging/fa4.tar.xz" "$archive"
echo "wrote dist/fa4.tar.xz ($size bytes)"
