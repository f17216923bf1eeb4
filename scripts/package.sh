#!/usr/bin/env bash
# Writes dist/accrual.tar.gz: the program, the examples, and every library that it needs except
# glibc's. It runs from wherever it is unpacked.
set -euo pipefail
source "$(dirname "$0")/env.sh"
env=$(ensure_env environment.yml)
cd "$ACCRUAL_ROOT"

program=$(scripts/build.sh)
stage=dist/accrual
rm -rf "$stage"
mkdir -p "$stage/bin" "$stage/lib"
install "$program" "$stage/bin"
cp -r README.md docs examples "$stage"
env -u LD_LIBRARY_PATH ldd "$stage"/bin/* |
  awk -v prefix="$env/" 'index($3, prefix) == 1 && !seen[$1]++ { print $1, $3 }' |
  while read -r name path; do install "$path" "$stage/lib/$name"; done

# Conda's libraries already search their own folder; only ours need patching.
"$env/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$stage"/bin/* "$stage"/lib/*
# shellcheck disable=SC2016 # The loader expands it.
"$env/bin/patchelf" --force-rpath --set-rpath '$ORIGIN/../lib' "$stage"/bin/*
tar -C dist --owner=0 --group=0 -czf dist/accrual.tar.gz accrual
rm -rf "$stage"
echo "$ACCRUAL_ROOT/dist/accrual.tar.gz"
