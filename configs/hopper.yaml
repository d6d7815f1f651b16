base: overlays/classic
data:
  env: Hopper-v5
  total_steps: 999424 # 488 epochs
  num_envs: 16
  rollout_steps: 128
  num_minibatches: 4
  gamma: 0.995
  gae_lambda: 0.97
model:
  learning_rate: 6e-4
  network:
    hidden_sizes: [128, 128]
    activation: relu
    head: beta
