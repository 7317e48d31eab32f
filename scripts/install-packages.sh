#!/usr/bin/env bash
# Installs the Debian packages that are missing, of these and of those given as arguments.
set -euo pipefail

packages=(
  # Building
  ca-certificates ccache clang-22 cmake g++ git lld-22 ninja-build python3-dev python3-venv
  # The compiler
  libmlir-22-dev llvm-22-dev llvm-22-tools mlir-22-tools
  # The runtime
  libgomp1 nlohmann-json3-dev
  # Tests, lint and benchmarks
  clang-format-22 clang-tidy-22 clang-tools-22 libgmock-dev libgtest-dev
  libclang-rt-22-dev libdnnl-dev libopenblas-dev iproute2 chromium
  "$@"
)

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian, so these are taken to be installed: ${packages[*]}"
  exit
fi

installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n')
missing=()
for package in "${packages[@]}"; do
  grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing Debian packages: ${missing[*]}"
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "error: there is no sudo; install those packages as root and try again" >&2
    exit 1
  fi
  apt=(sudo "${apt[@]}")
fi
# One unreachable source should not stop an install from the others.
"${apt[@]}" update || true
"${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null
