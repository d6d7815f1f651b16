# The paper's draws an epoch, in twice as many batches, from the first success on: a short one may be all there is.
data:
  replay:
    batch_size: 256
    updates: 20
    min_size: 1
