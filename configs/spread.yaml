base: overlays/classic
data:
  env: mpe2.simple_spread_v4.parallel_env
  total_steps: 1000000 # 625 epochs
  num_envs: 16
  rollout_steps: 100
  passes: 5
  num_minibatches: 8
  gamma: 0.9
  gae_lambda: 0.6
model:
  learning_rate: 2e-3
  entropy_coef: 0.03
  network:
    hidden_sizes: [128, 128]
    activation: relu
    layer_norm: true
