# yaml-language-server: $schema=schema.json
# GPT-J-6B with differential privacy, for 8 x A100-40GB. Each row of WikiText-2 is a record; docs/privacy.md explains.
#   trainer plan --config configs/gptj-private.yaml --ranks 8 --device a100-40gb
#   trainer prepare --config configs/gptj-private.yaml   # counts the records that are cut
#   mpirun -np 8 trainer --config configs/gptj-private.yaml
output: runs/gptj-private

model:
  path: EleutherAI/gpt-j-6b

data:
  train: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/train-*.parquet
  # Validation data must share no row with the records, and WikiText's splits share headings such as "= = History = =".
  validation: null
  sequence_length: 512 # a longer record is cut
  append_eos: false # the rows are lines, not documents

train:
  epochs: 3
  batch_size: 1024 # on average; a large batch drowns out more of the noise

optimizer:
  lr: 5e-5
  warmup: 0.1

privacy:
  epsilon: 8
  delta: 1e-6
  clip_norm: 1.0
