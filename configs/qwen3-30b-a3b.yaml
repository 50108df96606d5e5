# yaml-language-server: $schema=schema.json
# Qwen3-30B-A3B, a mixture of 128 experts, in full on one host of 8 x H100. Each GPU holds 16 experts of every block.
#   trainer plan --config configs/qwen3-30b-a3b.yaml --ranks 8 --device h100
output: runs/qwen3-30b-a3b

model:
  path: Qwen/Qwen3-30B-A3B

data:
  train: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/train-*.parquet
  validation: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/validation-*.parquet
  sequence_length: 4096
  append_eos: false  # the rows are lines

train:
  epochs: 1
  batch_size: 32

optimizer:
  lr: 1e-5
  warmup: 0.05

parallel:
  expert: 8
