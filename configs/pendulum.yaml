data:
  env: Pendulum-v1
  total_steps: 99328 # 97 epochs
  num_envs: 8
  passes: 10
  num_minibatches: 8
  gamma: 0.97
  gae_lambda: 0.9
model:
  learning_rate: 1e-3
  entropy_coef: 0.01
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
    log_std_init: 0
