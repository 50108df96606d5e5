#!/usr/bin/env bash
# Installs the dependencies if need be, and builds into build/ (or $TRAINER_BUILD).
# Usage: scripts/setup.sh [--cpu | --cuda | --cuda12 | --cuda13] [--site=FOLDER...] [-DNAME=VALUE...] [TARGET...]
# With no flag, the last build's kind is kept, or NVIDIA's driver decides. --cuda builds for GPUs even without a driver.
# --site names an installed Open MPI or NCCL to use in place of the environment's; the build folder remembers it.
# The default target is the trainer; `all` adds the tests. -D options go to CMake, which remembers them.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
build=${TRAINER_BUILD:-$trainer_root/build}

refuse() { echo "$1" >&2 && exit 2; }

kind='' sites=() settings=()
[[ ! -e $build/kind ]] || kind=$(< "$build/kind")
while [[ ${1:-} == -* ]]; do
  case $1 in
    --cpu | --cuda12 | --cuda13) kind=${1#--} ;;
    --cuda) [[ $kind == cuda* ]] || kind=cuda ;;
    --site=*)
      [[ -d ${1#*=}/lib || -d ${1#*=}/lib64 ]] || refuse "${1#*=} is not the folder of an installed library: it has no lib."
      sites+=("$(realpath "${1#*=}")")
      ;;
    -D*) settings+=("$1") ;;
    *) refuse "usage: scripts/setup.sh [--cpu | --cuda | --cuda12 | --cuda13] [--site=FOLDER...] [-DNAME=VALUE...] [TARGET...]" ;;
  esac
  shift
done
if [[ -z $kind ]]; then
  kind=$(kind_for_driver)
elif [[ $kind == cuda ]]; then
  kind=$(kind_for_driver)
  # A login node has no driver to go by, and CUDA 12 runs on every driver that CUDA 13 runs on.
  [[ $kind != cpu ]] || kind=cuda12
fi
known_sites=()
[[ ! -e $build/sites ]] || mapfile -t known_sites < "$build/sites"
((${#sites[@]} > 0)) || sites=("${known_sites[@]}")

prefix=$(environment build "$kind")
export PATH=$prefix/bin:$PATH CCACHE_DIR=${CCACHE_DIR:-$trainer_cache/ccache} CCACHE_BASEDIR=$trainer_root
# Toolkits that the shell has loaded must not mix with the environment's.
unset CUDA_HOME CUDA_PATH LIBRARY_PATH CPATH CFLAGS CXXFLAGS LDFLAGS

if [[ ! -e $build/prefix || $(< "$build/prefix") != "$prefix" || ${sites[*]} != "${known_sites[*]}" ]]; then
  search='' rpath=''
  for site in "${sites[@]}"; do
    search+="$site;"
    rpath+="-Wl,-rpath,$site/lib -Wl,-rpath,$site/lib64 "
  done
  compiler=$prefix/bin/x86_64-conda-linux-gnu
  options=(-DCMAKE_PREFIX_PATH="$search$prefix" -DCMAKE_C_COMPILER="$compiler-gcc" -DCMAKE_CXX_COMPILER="$compiler-g++"
    -DCMAKE_CXX_COMPILER_LAUNCHER="$trainer_root/scripts/cached-compiler.sh" -DTRAINER_WERROR="${TRAINER_WERROR:-OFF}"
    -DCMAKE_EXE_LINKER_FLAGS="$rpath-Wl,-rpath,$prefix/lib -Wl,-rpath-link,$prefix/lib")
  if [[ $kind != cpu ]]; then
    # Machine code for each generation, since a driver that is older than the toolkit cannot compile its PTX.
    oldest=70
    [[ $kind == cuda12 ]] || oldest=75
    options+=(-DTRAINER_CUDA=ON -DCMAKE_CUDA_COMPILER="$prefix/bin/nvcc" -DCMAKE_CUDA_HOST_COMPILER="$compiler-g++"
      -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_ARCHITECTURES="$oldest-real;80-real;90-real;100-real;120"
      -DCMAKE_CUDA_FLAGS="-Wno-deprecated-gpu-targets --threads=0"
      -DCMAKE_INCLUDE_PATH="$prefix/lib/python3.12/site-packages/include")
  fi
  cmake --fresh -S "$trainer_root" -B "$build" -G Ninja --log-level=WARNING "${options[@]}" "${settings[@]}" >&2
  ln -sfn "$prefix" "$build/env"
  echo "$kind" > "$build/kind"
  echo "$prefix" > "$build/prefix"
  for site in "${sites[@]}"; do echo "$site"; done > "$build/sites"
elif ((${#settings[@]} > 0)); then
  cmake -S "$trainer_root" -B "$build" --log-level=WARNING "${settings[@]}" >&2
fi
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:-trainer}" >&2
echo "The ${kind^^} build is in $build. \`source scripts/env.sh\` puts it on PATH." >&2
