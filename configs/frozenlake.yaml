data:
  env: FrozenLake8x8-v1
  env_kwargs:
    is_slippery: false
  total_steps: 59392 # 29 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 4
  gamma: 0.99
  gae_lambda: 0.95
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
