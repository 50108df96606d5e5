#!/usr/bin/env bash
# Sets up and builds if need be, then launches a config.
# Usage: scripts/run.sh [CONFIG] [ARGUMENTS OF trainer launch...]     The default is the demo, on two ranks.
set -euo pipefail
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
"$scripts/setup.sh"
# shellcheck source=scripts/env.sh
source "$scripts/env.sh"

if [[ $# -gt 0 && $1 != -* ]]; then
  exec trainer launch --config "$@"
fi
cd "$scripts/.." # The demo's text and output are relative to the repository.
exec trainer launch --config configs/demo.yaml --ranks 2 "$@"
