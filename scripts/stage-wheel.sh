#!/usr/bin/env bash
# Builds the program into FOLDER/bin and FOLDER/lib, for python/hatch_build.py.
set -euo pipefail
source "$(dirname "$0")/stage.sh"

# pip throws its own clone away, so Bazel's server and outputs for it must go too.
[[ -e $ACCRUAL_ROOT/bazel-bin ]] || trap '"$ACCRUAL_ROOT/scripts/bazel" clean --expunge' EXIT
# pip's isolation is not meant for the toolchain's programs.
unset PYTHONPATH
stage "$1"
