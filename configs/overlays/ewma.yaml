# An age of 49 gradient steps, since presets make several passes, and the paper's 8 would let the policy drift from a
# rollout. To change the batch size or the number of devices without retuning, see docs/algorithms.md.
model:
  ewma:
    decay: 0.98
