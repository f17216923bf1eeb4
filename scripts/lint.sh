#!/usr/bin/env bash
# Runs every linter. With --fix, formats the sources instead.
set -euo pipefail
source "$(dirname "$0")/env.sh"
bin=$(ensure_env environment-lint.yml)/bin
cd "$ACCRUAL_ROOT"

mapfile -t sources < <(find . \( -name '*.cc' -o -name '*.cu' -o -name '*.h' \) -type f)
if [[ ${1:-} == --fix ]]; then
  "$bin/buildifier" -r .
  "$bin/clang-format" -i "${sources[@]}"
  "$bin/ruff" check --fix-only --quiet
  exec "$bin/ruff" format --quiet
fi

# The native C++ rules are the ones that need no download.
"$bin/buildifier" -mode=check -lint=warn -r \
  -warnings=-native-cc-binary,-native-cc-common,-native-cc-info,-native-cc-library,-native-cc-test,-native-cc-toolchain .
"$bin/clang-format" --dry-run --Werror "${sources[@]}"
"$bin/shellcheck" --external-sources --source-path=scripts scripts/* tests/gpu-check .ci/run
"$bin/ruff" format --check
"$bin/ruff" check
"$bin/mypy" --python-executable "$(ensure_env environment-test.yml)/bin/python"
scripts/bazel build --config=tidy --define=CLANG_TIDY="$bin/clang-tidy" //...
