#!/usr/bin/env bash
# Runs the unit tests of the parsers and of all that has threads under ASan with UBSan, and then
# under TSan.
set -euo pipefail
cd -P "$(dirname "$0")/.."

# replica_test replaces the allocator, as the sanitizers do.
tests=(//common/... //agent/... //client/... //data/... //server/... //cli:one_process_test
  //worker/... -//worker:replica_test)
scripts/bazel test --config=asan --build_tests_only -- "${tests[@]}" //tests/fuzz:fuzz_test
scripts/bazel test --config=tsan --build_tests_only -- "${tests[@]}"
