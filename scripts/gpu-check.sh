#!/usr/bin/env bash
# Writes dist/accrual-gpu-check.tar.gz. On a machine with a GPU, unpack it and run accrual/gpu-check.
set -euo pipefail
source "$(dirname "$0")/stage.sh"
cd "$ACCRUAL_ROOT"

# cut_idx FILE FOLDER ROWS HEADER_BYTES ROW_BYTES: the first rows of a gzipped IDX file.
cut_idx() {
  local rows=$3
  gzip -dc "$data/$1" >"$work/whole"
  mkdir -p "$2"
  {
    head -c 4 "$work/whole"
    printf '%b' "$(printf '\\x%02x' 0 0 $((rows >> 8)) $((rows & 255)))"
    head -c $(($4 + rows * $5)) "$work/whole" | tail -c +9
  } | gzip -9 >"$2/$1"
}

# cut_split NAME FOLDER ROWS
cut_split() {
  cut_idx "$1-images-idx3-ubyte.gz" "$2" "$3" 16 784
  cut_idx "$1-labels-idx1-ubyte.gz" "$2" "$3" 8 1
}

scripts/bazel build //:libaccrual_cuda.so //kernels/cuda:conformance >&2
data=$(scripts/fashion-mnist.sh)
make_work_folder
WITHOUT_TABLES=1 stage "$work/accrual" bazel-bin/kernels/cuda/conformance
cut_split train "$work/accrual/data" 16384
cut_split t10k "$work/accrual/data" 1500
cut_split train "$work/accrual/data/small" 500
install tests/gpu-check "$work/accrual"
install -m 644 tests/{client_check.py,sanitizer-verdict.awk} "$work/accrual"
install -D -m 644 -t "$work/accrual/bench" bench/{common,ddp_train,gpu,gpu_client,gpu_peer,resnets}.py
scripts/python -c '' # Compiles the client's messages.
tar -c --exclude __pycache__ --exclude '*.pyi' python/accrual | tar -x -C "$work/accrual"
pack accrual-gpu-check.tar.gz 9
