# yaml-language-server: $schema=schema.json
# GPT-J-6B on sequences of 32,768 tokens, each split over 8 x A100-40GB. Name your own long documents in data.train.
#   trainer plan --config configs/gptj-32k.yaml --ranks 8 --device a100-40gb
#   mpirun -np 8 trainer --config configs/gptj-32k.yaml
output: runs/gptj-32k

model:
  path: EleutherAI/gpt-j-6b
  context: 32768  # it was pretrained on 2,048 tokens, so the loss at later positions starts high

data:
  train: books/*.txt
  sequence_length: 32768

train:
  epochs: 1
  batch_size: 8

optimizer:
  lr: 1e-5
  warmup: 0.1

parallel:
  context: 8
