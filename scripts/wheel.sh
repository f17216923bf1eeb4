#!/usr/bin/env bash
# Writes the wheel, with the program and the Python package, into dist, and prints its path.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$ACCRUAL_ROOT"

scripts/build.sh >/dev/null
rm -f dist/accrual-*.whl
"$(ensure_env environment-test.yml)/bin/python" -I -m pip wheel --quiet --no-deps --wheel-dir dist ./python >&2
realpath dist/accrual-*.whl
