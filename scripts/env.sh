# shellcheck shell=bash
# Puts the built trainer, its mpirun and cmake on PATH. Usage: source scripts/env.sh

trainer_build=${TRAINER_BUILD:-$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")/.." && pwd)/build}
if [[ -e $trainer_build/prefix ]]; then
  PATH=$trainer_build/bin:$(sed 's|$|/bin:|' "$trainer_build/sites" 2> /dev/null | tr -d '\n')$(< "$trainer_build/prefix")/bin:$PATH
  export PATH
  unset trainer_build
else
  echo "There is no build in $trainer_build. Run scripts/setup.sh first." >&2
  unset trainer_build
  false
fi
