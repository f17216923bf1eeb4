#!/usr/bin/env bash
# Prints a folder that holds Fashion-MNIST, fetching it into the cache if there is none.
set -euo pipefail
source "$(dirname "$0")/env.sh"

# Of the unpacked content, since Debian compresses the files afresh.
declare -A sha256=(
  [t10k-images-idx3-ubyte.gz]=5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b
  [t10k-labels-idx1-ubyte.gz]=0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34
  [train-images-idx3-ubyte.gz]=c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888
  [train-labels-idx1-ubyte.gz]=bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9
)
installed=/usr/share/datasets/fashion-mnist
cached=$ACCRUAL_CACHE/fashion-mnist
site=https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion

present() {
  for file in "${!sha256[@]}"; do [[ -r $1/$file ]] || return 1; done
}

verified() {
  for file in "${!sha256[@]}"; do
    [[ $(gzip -dc "$1/$file" | sha256sum) == "${sha256[$file]} "* ]] || return 1
  done
}

# With package lists of its own, apt needs no root.
from_debian() {
  mkdir -p lists/partial archives/partial
  local options=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o Acquire::Retries=1)
  apt-get download -qq dataset-fashion-mnist ||
    { apt-get "${options[@]}" update && apt-get "${options[@]}" download dataset-fashion-mnist; } ||
    return
  dpkg-deb --extract dataset-fashion-mnist_*.deb package && cp "package$installed"/*.gz data
}

from_site() {
  for file in "${!sha256[@]}"; do download "$site/$file" "data/$file" || return; done
}

if [[ -n ${FASHION_MNIST:-} ]]; then
  echo "$FASHION_MNIST"
elif present "$installed"; then
  echo "$installed"
elif present "$cached"; then
  echo "$cached"
else
  echo "Fetching Fashion-MNIST (30 MB) into $cached" >&2
  mkdir -p "$ACCRUAL_CACHE"
  work=$(mktemp -d "$cached.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  mkdir data
  if ! { from_debian &>/dev/null && verified data; } && ! { from_site && verified data; }; then
    echo "error: cannot fetch Fashion-MNIST; put the four files of $site in a folder, and name it in FASHION_MNIST" >&2
    exit 1
  fi
  mkdir -p "$cached"
  mv data/*.gz "$cached"
  echo "$cached"
fi
