# yaml-language-server: $schema=schema.json
# A first fine-tune: Pythia-160M on your own documents, one {"text": "..."} a line.
#   trainer plan --config configs/pythia.yaml --device rtx-4090
#   trainer launch --config configs/pythia.yaml --set data.train=notes.jsonl
output: runs/pythia

model:
  path: EleutherAI/pythia-160m

data:
  train: corpus/*.jsonl
  validation: 0.05 # held out of the above
  sequence_length: 1024

optimizer:
  lr: 2e-5
  warmup: 0.05
