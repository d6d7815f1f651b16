data:
  env: MiniGrid-KeyCorridorS3R2-v0
  total_steps: 999424 # 488 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 8
  gamma: 0.99
  gae_lambda: 0.95
  replay:
    batch_size: 256
    updates: 20
    min_size: 1
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
    image_layout: flat
  signals:
    count:
      power: 0 # every episode has new rooms, so only the visits within it matter
