# yaml-language-server: $schema=schema.json
# GPT-J-6B on WikiText-2, for 8 x A100-40GB:
#   trainer plan --config configs/gptj.yaml --ranks 8 --device a100-40gb
#   mpirun -np 8 trainer --config configs/gptj.yaml
output: runs/gptj

model:
  path: EleutherAI/gpt-j-6b

data:
  train: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/train-*.parquet
  validation: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/validation-*.parquet
  sequence_length: 2048
  append_eos: false # the rows are lines, not documents

train:
  epochs: 1
  batch_size: 32

optimizer:
  lr: 1e-5
  warmup: 0.1
