# yaml-language-server: $schema=schema.json
# Qwen3-30B-A3B with LoRA on a 4-bit base, sized for one 24 GB GPU. Attention and each of the experts have adapters.
#   trainer plan --config configs/qwen3-30b-a3b-qlora.yaml --device rtx-4090
extends: qwen3-30b-a3b.yaml
output: runs/qwen3-30b-a3b-qlora

data:
  sequence_length: 2048

train:
  batch_size: 16

optimizer:
  lr: 1e-4

parallel:
  expert: 1

lora:
  rank: 8
  alpha: 16
  base: nf4
