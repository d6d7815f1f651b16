data:
  env: mpe2.simple_spread_v4.parallel_env
  total_steps: 2000000 # 625 epochs
  num_envs: 32
  rollout_steps: 100
  passes: 5
  gamma: 0.95
model:
  entropy_coef: 0.01
  network:
    hidden_sizes: [128, 128]
    activation: relu
    layer_norm: true
