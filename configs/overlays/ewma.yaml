# The paper's decay. To change the batch size or the number of devices without retuning, see docs/batch-size.md.
model:
  ewma:
    decay: 0.889
