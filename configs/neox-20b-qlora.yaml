# yaml-language-server: $schema=schema.json
# GPT-NeoX-20B with LoRA on a 4-bit base, sized for one 24 GB GPU: the frozen weights take 12.4 GB instead of 41.
#   trainer plan --config configs/neox-20b-qlora.yaml --device rtx-4090
extends: gptj-lora.yaml
output: runs/neox-20b-qlora

model:
  path: EleutherAI/gpt-neox-20b

optimizer:
  lr: 1e-4

lora:
  base: nf4
