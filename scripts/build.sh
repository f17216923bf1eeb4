#!/usr/bin/env bash
# Builds the program and prints its path. Only the first build shows its progress.
set -euo pipefail
source "$(dirname "$0")/env.sh"

quiet=()
if [[ -x $ACCRUAL_ROOT/bazel-bin/accrual ]]; then
  quiet=("--ui_event_filters=-info,-stdout" --noshow_progress --show_result=0)
fi
"$ACCRUAL_ROOT/scripts/bazel" build "${quiet[@]}" //:accrual </dev/null >&2
realpath "$ACCRUAL_ROOT/bazel-bin/accrual"
