#!/usr/bin/env bash
# Runs the Python tests on the oldest and on the newest versions that we support.
#
#   scripts/test-versions.sh [--short] [oldest|newest]... [-- pytest's arguments]
#
# Each gets an environment under build/versions, and uses the compiler and the runtime in build/.
set -euo pipefail
cd "$(dirname "$0")/.."

home=$PWD/build/versions
# .venv has Python 3.11 on Debian 12, so both ends get the other one.
python_version=3.12
declare -A overrides=(
  [oldest]='torch==2.11.* transformers==5.17.*'
  [newest]='torch==2.16.* spmd_types==0.3.1 transformers>=5.27'
)
titan=$(grep -o 'torchtitan==.*' scripts/install-python.sh)
declare -A titans=([oldest]=$titan [newest]=torchtitan==0.5.0)
# torchtitan is installed without its requirements. These are the ones that 0.5's trainer imports.
declare -A extras=(
  [oldest]=''
  [newest]='grain==0.2.18 httpx==0.28.1 renderers==0.1.12 torch_remat==0.2.2'
)

is_short=false names=() pytest_arguments=()
while (($#)); do
  case $1 in
    --short) is_short=true ;;
    oldest | newest) names+=("$1") ;;
    --) pytest_arguments=("${@:2}") && break ;;
    *) echo "usage: $0 [--short] [oldest|newest]... [-- pytest's arguments]" >&2 && exit 2 ;;
  esac
  shift
done
((${#names[@]})) || names=(oldest newest)

upgrade=(--upgrade-package transformers)
if $is_short; then
  # CI runs this, and a new release of transformers should not turn a passing tree red.
  overrides[newest]=${overrides[newest]% *} upgrade=()
  pytest_arguments+=(--double=none @test/python/short-on-other-versions.txt)
fi

# uv installs PyTorch in well under a minute, and pip in several.
uv=$home/uv/bin/uv
if [[ ! -x $uv ]]; then
  "${PYTHON:-python3}" -m venv --clear "$home/uv"
  "$home/uv/bin/pip" install --quiet uv
fi

# The machine's own Python, or else conda-forge's, or else one that uv downloads.
python=$python_version
if ! "$uv" python find --no-project --system $python_version &>/dev/null &&
  command -v micromamba >/dev/null; then
  python=$home/python/bin/python
  if [[ ! -x $python ]]; then
    micromamba create --quiet --yes --prefix "$home/python" --channel conda-forge \
      "python=$python_version"
  fi
fi

install() {
  local environment=$home/$1 packages
  read -ra packages <<<"${extras[$1]}"
  [[ -x $environment/bin/python ]] || "$uv" venv --quiet --clear --python "$python" "$environment"
  "$uv" pip install --quiet --python "$environment" --editable '.[dev]' "${upgrade[@]}" \
    "${packages[@]}" --overrides <(tr ' ' '\n' <<<"${overrides[$1]}")
  "$uv" pip install --quiet --python "$environment" --no-deps "${titans[$1]}"
}

# uv leaves it to the first import to compile a module, and every rank would do that again.
unset PYTHONDONTWRITEBYTECODE

failed=()
for name in "${names[@]}"; do
  install "$name"
  echo "Testing the $name versions: $("$home/$name/bin/python" --version)," \
    "$("$uv" pip freeze --quiet --python "$home/$name" | grep -E '^(torch|transformers)==' | xargs)"
  "$home/$name/bin/pytest" -o "cache_dir=$home/$name/.pytest_cache" "${pytest_arguments[@]}" ||
    failed+=("$name")
done
if ((${#failed[@]})); then
  echo "error: tests failed on the ${failed[*]} versions" >&2
  exit 1
fi
