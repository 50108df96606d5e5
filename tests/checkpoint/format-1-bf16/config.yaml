output: run
model: {family: gptj, layers: 1, hidden: 8, heads: 2, mlp: 8, vocabulary: 12, context: 8}
data: {train: train.jsonl, append_eos: false}
train: {steps: 5, batch_size: 2, precision: bf16}
optimizer: {lr: 0.01, eps: 1e-4, state: bf16}
checkpoint: {every: 2, keep: 9}
