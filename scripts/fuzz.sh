#!/usr/bin/env bash
# Fuzzes the binary parsers and the template engine under AddressSanitizer and UndefinedBehaviorSanitizer, with 2 GiB of memory.
# Usage: scripts/fuzz.sh [SECONDS [NAME...]]     By default 600 seconds for each tests/fuzz/NAME_fuzzer.cpp.
# The inputs that a run finds stay in build-fuzz/corpus for the next; one that fails is saved in build-fuzz.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
build=$trainer_root/build-fuzz
seconds=${1:-600}
names=("${@:2}")

if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: scripts/fuzz.sh [SECONDS [NAME...]]" >&2 && exit 2
fi
if ((${#names[@]} == 0)); then
  mapfile -t names < <(basename -s _fuzzer.cpp "$trainer_root"/tests/fuzz/*_fuzzer.cpp)
fi

prefix=$(environment fuzz)
export PATH=$prefix/bin:$PATH
unset LIBRARY_PATH CPATH CFLAGS CXXFLAGS LDFLAGS
cmake -S "$trainer_root/tests/fuzz" -B "$build" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$prefix" \
  -DCMAKE_CXX_COMPILER="$prefix/bin/clang++" -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath,$prefix/lib"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${names[@]/%/_fuzzer}"

for name in "${names[@]}"; do
  if [[ ! -d $build/corpus/$name ]]; then
    "$(environment tools)/bin/python" "$trainer_root/tests/fuzz/seeds.py" "$build/corpus"
    mkdir -p "$build/corpus/$name"
  fi
  "$build/${name}_fuzzer" -max_total_time="$seconds" -rss_limit_mb=2048 -malloc_limit_mb=256 -timeout=10 \
    -print_final_stats=1 -artifact_prefix="$build/$name-" "$build/corpus/$name"
done
