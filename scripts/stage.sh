# Sourced by the scripts that build archives.
# shellcheck shell=bash
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

# stage FOLDER [PROGRAM...]: copies the program, its plugins, those other programs, the
# examples, and every library that they need except glibc's and NVIDIA's. WITHOUT_TABLES=1 leaves
# out the readers of tables, the S3 client and ICU's tables of encodings, which are most of the size.
stage() {
  local folder=$1 env program
  env=$(ensure_env environment.yml)
  program=$("$ACCRUAL_ROOT/scripts/build.sh")
  mkdir -p "$folder/bin" "$folder/lib"
  # The runfiles name this build's files, whatever else is left in the output folder.
  install "$program".runfiles/accrual/* "${@:2}" "$folder/bin"
  [[ -z ${WITHOUT_TABLES:-} ]] || rm "$folder"/bin/libaccrual_{csv,s3}.so
  cp -r "$ACCRUAL_ROOT/examples" "$folder"
  env -u LD_LIBRARY_PATH ldd "$folder"/bin/* |
    awk -v prefix="$env/" 'index($3, prefix) == 1 && !seen[$1]++ { print $1, $3 }' |
    while read -r name path; do install "$path" "$folder/lib/$name"; done
  if [[ -n ${WITHOUT_TABLES:-} ]]; then
    # ICU reads Unicode's own encodings without them, but the loader wants the symbol.
    local icu=("$folder"/lib/libicudata.so.*)
    "$env/bin/x86_64-conda-linux-gnu-gcc" -shared -x c -o "${icu[0]}" - \
      <<<"const char icudt${icu[0]##*.}_dat[256] = {0};"
  fi
  "$env/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$folder"/bin/* "$folder"/lib/*
  # For hosts and images that have no certificate authorities of their own.
  [[ -n ${WITHOUT_TABLES:-} ]] || install -m 644 "$env/ssl/cacert.pem" "$folder/lib"

  # Conda's libraries already search their own folder. Our programs must find those first, but the
  # plugin's path gives way to LD_LIBRARY_PATH, so that users can choose NVIDIA's libraries.
  # shellcheck disable=SC2016 # The loader expands it.
  local own='$ORIGIN/../lib'
  for program in "$folder"/bin/*; do
    if [[ $program == *.so ]]; then
      "$env/bin/patchelf" --remove-rpath "$program"
      "$env/bin/patchelf" --set-rpath "$own:/usr/local/cuda/lib64" "$program"
    else
      "$env/bin/patchelf" --force-rpath --set-rpath "$own" "$program"
    fi
  done
}

# Makes $work, a temporary folder that goes when the script ends.
make_work_folder() {
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
}

# pack NAME [LEVEL]: packs $work/accrual as dist/NAME, at that level of gzip, and prints its path.
pack() {
  mkdir -p "$ACCRUAL_ROOT/dist"
  tar -C "$work" --owner=0 --group=0 -I "gzip -${2:-6}" -cf "$ACCRUAL_ROOT/dist/$1" accrual
  echo "$ACCRUAL_ROOT/dist/$1"
}
