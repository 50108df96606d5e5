output: run
device: cpu

model:
  path: null
  init: random
  tokenizer: null
  dropout: 0
  family: gptj
  layers: 1
  hidden: 8
  heads: 2
  kv_heads: auto
  mlp: 8
  vocabulary: 12
  context: 8
  rotary: auto
  tied: auto
  parallel_residual: auto

data:
  train: [train.jsonl]
  validation: null
  sequence_length: 8
  text_field: text
  prompt: null
  completion: null
  chat: null
  messages_field: messages
  system_template: null
  user_template: null
  assistant_template: null
  tool_template: null
  split_text: none
  append_eos: false
  packing: concat
  shuffle: true
  max_sequences: null
  cache: "~/.cache/trainer"

train:
  epochs: null
  steps: 5
  batch_size: 2
  micro_batch_size: 1
  precision: bf16
  clip_norm: 1
  seed: 42
  freeze: []
  time_limit: 0.001s
  eval_every: null

optimizer:
  name: adamw
  lr: 0.01
  betas: [0.9, 0.999]
  eps: 1.0e-4
  weight_decay: 0
  schedule: linear
  min_lr: 0
  warmup: 0
  state: bf16

parallel:
  sharding: zero1
  shard_group: null
  unit: block
  reduce_dtype: fp32
  tensor: 1
  pipeline: 1
  schedule: 1f1b
  timeout: 10m

memory:
  recompute: none
  recomputed_blocks: 0
  offload: none
  offloaded_units: 0
  offload_path: null
  wave: 1
  limit: null

checkpoint:
  every: 2
  keep: 9

report:
  prompts: []
  sample_tokens: 64

cuda:
  attention: auto
  graphs: true
