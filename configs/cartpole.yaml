data:
  env: CartPole-v1
  total_steps: 98304 # 96 epochs, or 48 on two ranks
  num_envs: 8
  passes: 4
  num_minibatches: 4
  gamma: 0.99
  gae_lambda: 0.95
model:
  learning_rate: 1e-3
  # Once every episode lasts 500 steps the advantages are noise. These two keep the policy from drifting on it.
  anneal_clip: true
  entropy_coef: 0.01
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
