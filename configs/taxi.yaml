# Taxi gives its action masks in the info.
data:
  env: Taxi-v4
  total_steps: 399360 # 195 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 4
  gamma: 0.99
  gae_lambda: 0.95
model:
  learning_rate: 1e-3
  entropy_coef: 0.05 # with less, it settles on detours
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
