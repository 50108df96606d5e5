# yaml-language-server: $schema=schema.json
# Full fine-tuning of GPT-J-6B on one 24 GB GPU. Weights, gradients and optimizer state rest in host memory.
#   trainer plan --config configs/gptj-offload.yaml --device rtx-4090
extends: gptj.yaml
output: runs/gptj-offload

memory:
  offload: all
  # offload_path: /scratch/offload # a fast disk, if the host has less memory than the plan asks for
