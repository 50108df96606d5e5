# yaml-language-server: $schema=schema.json
# Teaches SmolLM2-135M to follow instructions. A CPU is enough for a few hundred examples.
# The templates fit the rows of Self-Instruct's seed_tasks.jsonl (github.com/yizhongw/self-instruct), such as
#   {"instruction": "Sort the words.", "instances": [{"input": "pear apple", "output": "apple pear"}]}
# `trainer preview --config configs/instruct.yaml` shows which tokens are learnt.
#   trainer plan --config configs/instruct.yaml --device cpu
output: runs/instruct

model:
  path: HuggingFaceTB/SmolLM2-135M

data:
  train: seed_tasks.jsonl
  validation: 0.1
  sequence_length: 512
  prompt: "Instruction: {instruction}\n{instances.0.input}\nAnswer:"
  completion: " {instances.0.output}"

train:
  epochs: 1
  batch_size: 2

optimizer:
  lr: 5e-4
  warmup: 0.1

lora:
  rank: 16
  alpha: 32
