# yaml-language-server: $schema=schema.json
# Llama-3.1-8B with LoRA on a 4-bit base, on sequences of 65,536 tokens and one 24 GB GPU. `auto` runs the MLPs in chunks
# and offloads the blocks' inputs to host memory. Name your own long documents in data.train.
#   trainer plan --config configs/llama-8b-64k-qlora.yaml --device rtx-4090
output: runs/llama-8b-64k-qlora

model:
  path: meta-llama/Llama-3.1-8B

data:
  train: books/*.txt
  sequence_length: 65536

train:
  epochs: 1
  batch_size: 4

optimizer:
  lr: 1e-4
  warmup: 0.05

lora:
  rank: 16
  alpha: 32
  targets: all-linear
  base: nf4
