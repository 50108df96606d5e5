# yaml-language-server: $schema=schema.json
# GPT-J-6B on WikiText-2 with LoRA. The frozen base takes 12 GB in 16 bits, so one 24 GB GPU is enough.
#   trainer plan --config configs/gptj-lora.yaml --device rtx-4090
output: runs/gptj-lora

model:
  path: EleutherAI/gpt-j-6b

data:
  train: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/train-*.parquet
  validation: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/validation-*.parquet
  sequence_length: 1024
  append_eos: false  # the rows are lines

train:
  epochs: 1
  batch_size: 16
  eval_every: 50

optimizer:
  lr: 2e-4
  warmup: 0.05

lora:
  rank: 16
  alpha: 32
  dropout: 0.05
  targets: all-linear
