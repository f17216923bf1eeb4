#!/usr/bin/env bash
# Installs the Debian packages that the tests of deployment and of the pages need. Needs root.
set -euo pipefail

packages=(buildah chromium chromium-driver fonts-dejavu-core iproute2 munge openssl
  slurm-client slurmctld slurmd strace)
if dpkg -s "${packages[@]}" &>/dev/null; then exit 0; fi

# The tests start their own Slurm, so the packages must start no service.
policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
  trap 'rm "$policy"' EXIT
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
