# shellcheck shell=bash
# What the parts of gpu-check.sh run, in tests/ with the bundle's programs on PATH. Sourced, not run.

run_pytest() {
  "$TRAINER_PYTHON" -m pytest -q --tb=short -rfE --continue-on-collection-errors -p support.gpu_check_plugin "$@"
}

# Prints all of a case's output at once, with its name on the last line.
run_case() {
  local output status=0
  output=$(run_pytest -rfEs "$1" 2>&1) || status=1
  echo "$output: ${1#*::}" | grep -v '\[100%\]$'
  return "$status"
}

# Runs the chosen cases of gpu_cases.py side by side, each in a process of its own: most of their time is start-up.
run_cases() {
  local cases
  cases=$(run_pytest device/gpu_cases.py --collect-only "$@" | grep '::') || return
  OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive xargs -d '\n' -n 1 -P "$((($(nproc) + 1) / 2))" \
    bash -c 'run_case "$@"' - <<< "$cases"
}

benchmark() {
  local size=()
  [[ $TRAINER_TEST_DEVICE == cuda ]] || size=(--tiny)
  ../scripts/benchmark.sh --rounds 1 "${size[@]}" "$@"
}

# Every kernel against its reference, whole runs on the fast paths, and then one speed with the GPU to itself.
check_quickly() {
  local status=0 kernels
  test_kernels "the device's kernels match the references,[cudnn]" &
  kernels=$!
  run_cases -m quick || status=1
  wait "$kernels" || status=1
  benchmark --case gpu-pythia-160m --contender trainer-single | grep '^|' || status=1
  return "$status"
}

check_kernels() {
  test_kernels "the device's kernels match the references,[fp8],[cudnn]"
  test_train "[fast-paths],[fp8]"
}

# Any kernel may be handed a wrong address by us, but only our own kernels' races are ours. Those run in a test that
# calls no library: with a filter on the kernels' names, racecheck itself crashes in cuBLAS's. See docs/gpu.md.
check_with_sanitizer() {
  local status=0 tool tests="the device's kernels match the references,[fp8],[cudnn]"
  command -v compute-sanitizer && compute-sanitizer --version
  for tool in memcheck racecheck synccheck; do
    echo "--- $tool"
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no test_kernels "$tests" || status=1
    tests="[own-kernels]"
  done
  return "$status"
}

export -f run_pytest run_case run_cases benchmark check_quickly check_kernels check_with_sanitizer
