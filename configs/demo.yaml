# yaml-language-server: $schema=schema.json
# A small GPT-J learns this repository's C++ byte by byte, sharded with ZeRO-3. It downloads nothing.
# Run it from the repository's root, or with scripts/run.sh.
#   trainer plan --config configs/demo.yaml --ranks 2 --device cpu
output: runs/demo

model:
  family: gptj
  layers: 2
  hidden: 128
  heads: 4
  context: 128
  tokenizer: bytes

data:
  train: lib/*/*.h
  validation: 0.05

train:
  steps: 300
  batch_size: 16
  eval_every: 50

optimizer:
  lr: 3e-3
  warmup: 20

parallel:
  sharding: zero3
