# yaml-language-server: $schema=schema.json
# GPT-NeoX-20B on 12 hosts of 8 x A100-40GB: tensor 2 x pipeline 4 x 12 data-parallel ranks under ZeRO-1.
#   trainer plan --config configs/neox-20b-96gpus.yaml --ranks 96 --device a100-40gb
extends: neox-20b.yaml
output: runs/neox-20b-96gpus

train:
  batch_size: 192 # 16 sequences a pipeline, which keeps its stages busy

parallel:
  tensor: 2
  pipeline: 4
  sharding: zero1
