# GPT-NeoX-20B on one host of 8 x A100-80GB, with every layer split eight ways and ZeRO-1.
extends: neox-20b.yaml
output: runs/neox-20b-tensor8

parallel:
  tensor: 8
  sharding: zero1
