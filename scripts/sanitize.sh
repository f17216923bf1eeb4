#!/usr/bin/env bash
# Runs the tests of the server and the client under ASan with UBSan, and then under TSan.
set -euo pipefail
cd "$(dirname "$0")/.."

threaded=(//cli:one_process_test //server:listener_test //worker:weight_receiver_test)
scripts/bazel test --config=asan //server/... "${threaded[@]}"
scripts/bazel test --config=tsan //server/... "${threaded[@]}"
