base: overlays/classic
data:
  env: MiniGrid-KeyCorridorS3R2-v0
  total_steps: 999424 # 488 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 8
  replay:
    batch_size: 256
    updates: 20
    min_size: 1
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    image_layout: flat
  signals:
    count:
      power: 0 # every episode has new rooms, so only the visits within it matter
