#!/usr/bin/env bash
# Times the trainer beside Transformers, FSDP2, DeepSpeed, PEFT and Opacus. See scripts/benchmark.sh --help.
# On a machine that is already set up, TRAINER_PYTHON names a Python that has the peers (on a GPU, one with PyTorch's
# CUDA build), and TRAINER_PROGRAM a built trainer whose mpirun is on PATH.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
python=${TRAINER_PYTHON:-$(environment tools peers)/bin/python}
python=$(command -v "$python")
if [[ -z ${TRAINER_PROGRAM:-} && " $* " != *" --help "* ]]; then
  "$trainer_root/scripts/setup.sh"
  # shellcheck source=scripts/env.sh
  source "$trainer_root/scripts/env.sh"
fi
PYTHONPATH=$trainer_root/scripts${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m benchmark "$@"
