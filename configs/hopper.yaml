data:
  env: Hopper-v5
  total_steps: 999424 # 488 epochs
  rollout_steps: 256
  num_minibatches: 8
  gamma: 0.995
model:
  learning_rate: 3e-4
  network:
    log_std_init: -1.0
