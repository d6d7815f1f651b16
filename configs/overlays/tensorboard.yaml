# It needs the tensorboard extra. To see the curves: tensorboard --logdir runs
trainer:
  logger+:
    class_path: lit_ppo.features.trackers.TensorBoard
