# yaml-language-server: $schema=schema.json
# GPT-NeoX-20B on one host of 8 x A100-80GB, with every layer split eight ways and ZeRO-1.
#   trainer plan --config configs/neox-20b-tensor8.yaml --ranks 8 --device a100-80gb
extends: neox-20b.yaml
output: runs/neox-20b-tensor8

parallel:
  tensor: 8
  sharding: zero1
