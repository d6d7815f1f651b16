# Attention over the last 64 steps. Gradients reach a past step only within its chunk, so chunks are as long as that.
data:
  chunk_length: 64
model:
  network:
    memory: attention
