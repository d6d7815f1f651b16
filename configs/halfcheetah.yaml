base: overlays/classic
data:
  env: HalfCheetah-v5
  total_steps: 999424 # 488 epochs
  num_envs: 16
  rollout_steps: 128
  num_minibatches: 4
  gamma: 0.98
  gae_lambda: 0.83
model:
  learning_rate: 3.5e-4
  entropy_coef: 0.005
  network:
    hidden_sizes: [256, 256]
    activation: relu
    log_std_init: -1.2
