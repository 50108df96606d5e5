# yaml-language-server: $schema=schema.json
# Full fine-tuning of GPT-NeoX-20B, for 8 x A100-80GB:
#   trainer plan --config configs/neox-20b.yaml --ranks 8 --device a100-80gb
extends: gptj.yaml
output: runs/neox-20b

model:
  path: EleutherAI/gpt-neox-20b
