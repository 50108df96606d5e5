# yaml-language-server: $schema=schema.json
# All of Llama-3.1-8B on sequences of 262,144 tokens, each split over 8 x H100. Name your own long documents in data.train.
#   trainer plan --config configs/llama-8b-256k.yaml --ranks 8 --device h100
#   mpirun -np 8 trainer --config configs/llama-8b-256k.yaml
output: runs/llama-8b-256k

model:
  path: meta-llama/Llama-3.1-8B
  context: 262144  # twice what it was trained on

data:
  train: books/*.txt
  sequence_length: 262144

train:
  epochs: 1
  batch_size: 4

optimizer:
  lr: 1e-5
  warmup: 0.1

parallel:
  context: 8
