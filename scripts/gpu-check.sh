#!/usr/bin/env bash
# Checks the trainer on an NVIDIA GPU, from this tree and the bundle of scripts/gpu-bundle.sh. It installs and downloads
# nothing, and each part takes under 8 minutes; the first, `quick`, under two. See docs/gpu.md.
# Usage: scripts/gpu-check.sh [--cpu] [--limit SECONDS] [--logs FOLDER] [PART]...
# TRAINER_PYTHON names the Python that has PyTorch's wheel; the default is python3.
set -euo pipefail
# shellcheck source=scripts/gpu-common.sh
source "$(dirname "${BASH_SOURCE[0]}")/gpu-common.sh"

refuse() {
  echo "gpu-check: $*" >&2
  exit 2
}

all=(quick kernels features sanitizer memory suite ranks gptj pythia qwen llama private)
# In seconds. Unpacking takes a few more.
declare -A limits=([quick]=120 [kernels]=180)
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

# check PART PACKAGES COMMAND... runs a part, if it was asked for, under its time limit, and shows the end of its log.
declare -A results
check() {
  local part=$1 package began=$SECONDS status=0 verdict=passed
  [[ " ${parts[*]} " == *" $part "* ]] || return 0
  for package in $2; do
    has_package "$package" || { results[$part]="skipped: $python lacks $package" && return; }
  done
  echo "=== $part"
  timeout --signal INT --kill-after 5 "${limit:-${limits[$part]:-$usual_limit}}" bash -eo pipefail -c '"$@"' - "${@:3}" \
    &> "$logs/$part.log" < /dev/null &
  wait $! || status=$?
  ((status == 0)) || verdict="FAILED with status $status"
  ((status != 124 && status != 137)) || verdict="FAILED to finish"
  results[$part]="$verdict within $((SECONDS - began))s"
  echo "=== the end of $logs/$part.log"
  tail -n 40 "$logs/$part.log" | cut -c1-200
}

# shellcheck source=scripts/gpu-parts.sh
source "$trainer_root/scripts/gpu-parts.sh"

check quick pytest check_quickly
check kernels "" check_kernels
check features pytest run_cases -k test_feature
if [[ $device == cuda ]]; then
  # The machine's own sanitizer belongs to its driver, so it comes before the bundle's.
  PATH=$PATH:/usr/local/cuda/bin:$work/sanitizer check sanitizer "" check_with_sanitizer
else
  results[sanitizer]="skipped: it needs a GPU"
fi
check memory pytest run_pytest -rfEP device/gpu_cases.py -k test_memory

# The other folders never open a device.
suite=(apps checkpoint comm device privacy report train test_programs.py)
! has_package xdist || suite+=(--numprocesses "$((($(nproc) + 1) / 2))")
OMP_NUM_THREADS=2 check suite pytest run_pytest "${suite[@]}" -k "not real_model"
# Ranks that share a GPU wait for each other's turns on it, and would wait for those of any other part too.
check ranks "" "$python" -m support.two_ranks

check gptj transformers benchmark --case gpu-gptj-6b --contender trainer-single trainer-fp8 tuned
check pythia transformers benchmark --case gpu-pythia-160m gpu-pythia-1.4b
check qwen "transformers liger_kernel" benchmark --case gpu-qwen2.5-0.5b
check llama "transformers peft liger_kernel" benchmark --case gpu-llama3-8b
check private "" benchmark --case gpu-short-records

[[ $device == cpu ]] || device=$(nvidia-smi -i 0 --query-gpu=name,driver_version --format=csv,noheader) || device=cuda
echo "=== Summary: $device; PyTorch $version; ${SECONDS}s"
for part in "${parts[@]}"; do printf '%-14s %s\n' "$part" "${results[$part]}"; done
[[ ${results[*]} != *FAILED* ]]
