# shellcheck shell=bash
# Makes the conda-forge environments that the other scripts use. Sourced, not run.

trainer_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
trainer_cache=${XDG_CACHE_HOME:-$HOME/.cache}/trainer

# Prints the path of a conda-compatible installer, fetching micromamba if there is none.
find_installer() {
  local name
  for name in micromamba mamba conda "$trainer_cache/micromamba"; do
    command -v "$name" && return
  done
  local release=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-linux-64
  local checksum=9496f94a8b78c536573c93d946ec9bba74bd9ff79ee55aaa4b546e30db8f511b
  local download="$trainer_cache/micromamba.$$"
  curl --fail --location --silent --show-error --output "$download" "$release" || return
  echo "$checksum  $download" | sha256sum --check --quiet >&2 || return
  chmod +x "$download" && mv "$download" "$trainer_cache/micromamba" && echo "$trainer_cache/micromamba"
}

# environment LIST... prints the folder of an environment with the packages of scripts/packages/LIST.txt, making it
# first if need be. The folder is named after the lists' content, so checkouts share it until a list changes.
# A line `pip:NAME` is for what conda-forge lacks. pip installs no dependencies, so the list names them too.
environment() (
  set -euo pipefail
  local list packages=() from_conda from_pip prefix installer
  for list; do
    [[ -e $trainer_root/scripts/packages/$list.txt ]] || { echo "There is no scripts/packages/$list.txt." >&2 && exit 2; }
    mapfile -t -O "${#packages[@]}" packages < <(grep -v '^#' "$trainer_root/scripts/packages/$list.txt")
  done
  prefix="$trainer_cache/envs/$list-$(printf '%s\n' "${packages[@]}" | sha256sum | cut -c1-8)"
  mkdir -p "$trainer_cache/envs"
  exec 9> "$trainer_cache/envs/lock"
  [[ -e $prefix/.complete ]] || flock 9
  if [[ ! -e $prefix/.complete ]]; then
    echo "Installing the $list packages into $prefix" >&2
    installer=$(find_installer) || exit
    mapfile -t from_conda < <(printf '%s\n' "${packages[@]}" | grep -v '^pip:')
    mapfile -t from_pip < <(printf '%s\n' "${packages[@]}" | sed -n 's/^pip://p')
    rm -rf "$prefix"
    # The override lets a login node with no NVIDIA driver install the CUDA packages.
    [[ $list != cuda* ]] || export CONDA_OVERRIDE_CUDA=${list#cuda}.9
    MAMBA_ROOT_PREFIX=$trainer_cache/conda "$installer" create --yes --quiet --prefix "$prefix" \
      --override-channels --channel conda-forge "${from_conda[@]}" >&2 || exit
    ((${#from_pip[@]} == 0)) ||
      "$prefix/bin/python" -m pip install --quiet --no-deps --root-user-action ignore "${from_pip[@]}" >&2 || exit
    touch "$prefix/.complete"
  fi
  echo "$prefix"
)

# Prints the build that this host's GPUs call for: cuda13, cuda12, or cpu where there is no NVIDIA driver.
kind_for_driver() {
  local gpus driver capability kind=cuda13
  if ! gpus=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2> /dev/null); then
    if [[ -e /proc/driver/nvidia/version ]]; then echo cuda12; else echo cpu; fi
    return
  fi
  driver=${gpus%%.*}
  if ((driver < 525)); then
    echo "NVIDIA's driver here is $driver, and the trainer needs 525 or later. Update it, or build for other hosts" \
      "with --cuda12, or without GPUs with --cpu." >&2
    return 2
  fi
  ((driver >= 580)) || kind=cuda12
  # CUDA 13 has no code for GPUs before Turing, although driver 580 still runs them.
  for capability in $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader); do
    [[ $capability != [1-6].* && $capability != 7.[0-4] ]] || kind=cuda12
  done
  echo "$kind"
}
