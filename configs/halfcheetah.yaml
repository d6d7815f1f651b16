data:
  env: HalfCheetah-v5
  total_steps: 999424 # 488 epochs
  rollout_steps: 256
  num_minibatches: 8
  gamma: 0.98
  gae_lambda: 0.92
model:
  learning_rate: 3e-4
  network:
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -1.5
