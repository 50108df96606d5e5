# yaml-language-server: $schema=schema.json
# Teaches SmolLM2-135M-Instruct to prefer better answers, with DPO and LoRA. A CPU is enough for a few hundred pairs.
# dpo_en_demo.json is in the data folder of LLaMA-Factory (github.com/hiyouga/LLaMA-Factory). TRL's rows work too.
# `trainer preview --config configs/dpo.yaml` shows both sides of the first pairs.
#   trainer plan --config configs/dpo.yaml --device cpu
output: runs/dpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: dpo_en_demo.json
  validation: 0.1
  sequence_length: 1024

train:
  epochs: 1
  batch_size: 8

optimizer:
  lr: 2e-4

lora:
  rank: 16
  alpha: 32

preference:
  loss: dpo
  beta: 0.1
