# The small tanh network and the many passes that most PPO code has. The presets were tuned on top of these.
data:
  num_envs: 8
  passes: 10
  num_minibatches: 4
  gamma: 0.99
  gae_lambda: 0.95
model:
  learning_rate: 1e-3
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
    log_std_init: 0
