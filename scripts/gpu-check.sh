#!/usr/bin/env bash
# Checks the trainer on an NVIDIA GPU, from this tree and the bundle of scripts/gpu-bundle.sh. It installs and downloads
# nothing, and each part takes under 8 minutes. See docs/gpu.md.
# Usage: scripts/gpu-check.sh [--cpu] [--limit SECONDS] [--logs FOLDER] [PART]...
# TRAINER_PYTHON names the Python that has PyTorch's wheel; the default is python3.
set -euo pipefail
# shellcheck source=scripts/gpu-common.sh
source "$(dirname "${BASH_SOURCE[0]}")/gpu-common.sh"

refuse() {
  echo "gpu-check: $*" >&2
  exit 2
}

all=(kernels sanitizer features memory suite ranks timing pythia gptj gptj-compiled)
# In seconds. Unpacking takes a few more. The suite and the ranks run side by side.
declare -A limits=([kernels]=180 [timing]=170)
usual_limit=450
device=cuda limit='' logs=$trainer_root/build-bundle/logs parts=()
while (($# > 0)); do
  if [[ $1 == --cpu ]]; then
    device=cpu
  elif [[ $1 == --limit && ${2:-} =~ ^[1-9][0-9]*$ ]]; then
    limit=$2 && shift
  elif [[ $1 == --logs && -n ${2:-} ]]; then
    logs=$(realpath -m "$2") && shift
  elif [[ " ${all[*]} " == *" $1 "* && $1 != *" "* ]]; then
    parts+=("$1")
  else
    refuse "cannot use '$1'. $(sed -n 's/^# \(Usage.*\)/\1/p' "${BASH_SOURCE[0]}") The parts: ${all[*]}"
  fi
  shift
done
((${#parts[@]} > 0)) || parts=("${all[@]}")

[[ -e $bundle ]] || refuse "$bundle is missing; make it with scripts/gpu-bundle.sh, and copy it here with the tree"
python=$(command -v "${TRAINER_PYTHON:-python3}") || refuse "there is no ${TRAINER_PYTHON:-python3}; set TRAINER_PYTHON"
[[ $python == /* ]] || python=$PWD/$python
wheel=$(wheel_of "$python" 2> /dev/null) || refuse "$python has no PyTorch; set TRAINER_PYTHON to a Python that has"
read -r version packages <<< "$wheel"

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
"$python" -m tarfile --extract "$bundle" "$work" 2> "$work/errors" ||
  refuse "cannot unpack $bundle: $(tail -1 "$work/errors")"
[[ $(< "$work/sources") == "$(source_digest)" ]] || refuse "the bundle is from other sources; run scripts/gpu-bundle.sh"
[[ $(< "$work/torch-version") == "$version" ]] ||
  refuse "the bundle is for PyTorch $(< "$work/torch-version"), but $python has $version; run scripts/gpu-bundle.sh" \
    "with TRAINER_PYTHON set to a Python that has $version"
link_wheel "$packages" "$work/lib"
mkdir -p "$logs"

export PATH=$work/bin:$PATH TRAINER_BUILD=$work TRAINER_TEST_DEVICE=$device PYTHONUNBUFFERED=1
export TRAINER_PYTHON=$python TRAINER_PROGRAM=$work/bin/trainer
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
cd "$trainer_root/tests"

has_package() { "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"; }

# start PART PACKAGES COMMAND... starts a part, if it was asked for, in the background and under its time limit.
declare -A results processes began
start() {
  local part=$1 package
  [[ " ${parts[*]} " == *" $part "* ]] || return 0
  for package in $2; do
    has_package "$package" || { results[$part]="skipped: $python lacks $package" && return; }
  done
  echo "=== $part"
  timeout --signal INT --kill-after 5 "${limit:-${limits[$part]:-$usual_limit}}" "${@:3}" \
    &> "$logs/$part.log" < /dev/null &
  processes[$part]=$! began[$part]=$SECONDS
}

# Waits for a part, and shows the end of its log.
finish() {
  local part=$1 status=0 verdict=passed
  [[ -v processes[$part] ]] || return 0
  wait "${processes[$part]}" || status=$?
  ((status == 0)) || verdict="FAILED with status $status"
  ((status != 124 && status != 137)) || verdict="FAILED to finish"
  results[$part]="$verdict within $((SECONDS - began[$part]))s"
  echo "=== the end of $logs/$part.log"
  tail -n 25 "$logs/$part.log" | cut -c1-200
}

alone() { start "$@" && finish "$1"; }

export kernels="the device's kernels match the references,[fp8]"
# shellcheck disable=SC2016
alone kernels "" bash -ec 'test_kernels "$kernels"; test_train "[fast-paths],[fp8]"'

# Any kernel may be handed a wrong address by us, but only our own kernels' races are ours.
if [[ $device == cuda ]]; then
  # shellcheck disable=SC2016
  PATH=$PATH:$work/sanitizer alone sanitizer "" bash -ec '
    sanitize() { compute-sanitizer --error-exitcode 1 --report-api-errors no "$@" test_kernels "$kernels"; }
    sanitize --tool memcheck
    for tool in racecheck synccheck; do sanitize --tool "$tool" --kernel-name kns=trainer; done'
else
  results[sanitizer]="skipped: it needs a GPU"
fi

pytest=("$python" -m pytest -q --tb=short -rfE --continue-on-collection-errors -p support.gpu_check_plugin)
alone features pytest "${pytest[@]}" -rfEs device/gpu_cases.py -k test_feature
alone memory pytest "${pytest[@]}" -rfEP device/gpu_cases.py -k test_memory

! has_package xdist || pytest+=(--numprocesses "$((($(nproc) + 1) / 2))")
start suite pytest "${pytest[@]}" -k "not real_model"
start ranks "" "$python" -m support.two_ranks
finish ranks
finish suite

# benchmark PART CASE CONTENDER...
benchmark() {
  local case=$2
  [[ $device == cuda ]] || case=tiny
  alone "$1" transformers ../scripts/benchmark.sh --case "$case" --contender "${@:3}" --rounds 1
}
benchmark timing gpu-gptj-1b trainer-single transformers
benchmark pythia gpu-pythia-1.4b trainer-single trainer-fp8 transformers compiled
benchmark gptj gpu-gptj-6b trainer-single trainer-fp8 transformers
benchmark gptj-compiled gpu-gptj-6b trainer-single compiled

[[ $device == cpu ]] || device=$(nvidia-smi -i 0 --query-gpu=name,driver_version --format=csv,noheader) || device=cuda
echo "=== Summary: $device; PyTorch $version; ${SECONDS}s"
for part in "${parts[@]}"; do printf '%-14s %s\n' "$part" "${results[$part]}"; done
[[ ${results[*]} != *FAILED* ]]
