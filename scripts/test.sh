#!/usr/bin/env bash
# Installs, builds, and runs the unit tests and then the tests across processes.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/bazel test //...
scripts/python -m pytest "$@"
