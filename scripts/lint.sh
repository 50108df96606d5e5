#!/usr/bin/env bash
# Runs the formatters' checks and the linters, with warnings as errors.
# Usage: scripts/lint.sh [--fix] [FILE | FOLDER]...     The default is the whole repository; --fix formats first.
# clang-tidy needs a configured build/ (or $TRAINER_BUILD), and uses build-cuda/ for what only that build compiles.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

fix=false
[[ ${1:-} != --fix ]] || { fix=true && shift; }
chosen=()
for path; do
  [[ -e $path ]] || { echo "$path does not exist. Usage: scripts/lint.sh [--fix] [FILE | FOLDER]..." >&2 && exit 2; }
  chosen+=("$(realpath "$path")")
done
tools=$(environment tools)
PATH=$tools/bin:$PATH
cd "$trainer_root"

cpp=() python=() typed=() shell=()
while IFS= read -r -d '' file; do
  [[ -f $file ]] || continue
  case $file in
    *.cpp | *.h | *.cu | *.cuh) cpp+=("$file") ;;
    tests/*.py) python+=("$file") ;;
    *.py) python+=("$file") typed+=("$file") ;;
    *.sh | *.sbatch | .ci/run) shell+=("$file") ;;
  esac
done < <(git ls-files -z --cached --others --exclude-standard -- "${chosen[@]}")
wait $! # A listing that failed must not pass as a repository with nothing to check.

failed=()
# check LIST COMMAND... runs the command on the files in the array named LIST, if there are any.
check() {
  local -n files=$1
  shift
  ((${#files[@]} == 0)) || "$@" "${files[@]}" || failed+=("$1 $2")
}

if $fix; then
  check cpp clang-format -i
  check python ruff check --quiet --fix-only
  check python ruff format --quiet
fi
check cpp clang-format --dry-run --Werror
check python ruff check --quiet
check python ruff format --quiet --check
check shell shellcheck --external-sources
check typed mypy --strict --no-error-summary --cache-dir "$trainer_cache/mypy"
check cpp python scripts/tidy.py --cache "$trainer_cache/tidy" --resources "$tools"/lib/clang/* \
  --build "${TRAINER_BUILD:-build}" --build build-cuda

if ((${#failed[@]} > 0)); then
  printf 'Failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "Lint passed: ${#cpp[@]} C++, ${#python[@]} Python and ${#shell[@]} shell files."
