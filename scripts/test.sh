#!/usr/bin/env bash
# Sets up and builds if need be, then runs every test. Arguments go to pytest, which runs the C++ test programs too.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
"$trainer_root/scripts/setup.sh" all
tools=$(environment tools)
# shellcheck source=scripts/env.sh
source "$trainer_root/scripts/env.sh"
cd "$trainer_root/tests"
exec "$tools/bin/python" -m pytest "$@"
