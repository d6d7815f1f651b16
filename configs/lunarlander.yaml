data:
  env: LunarLander-v3
  total_steps: 999424 # 244 epochs
  num_envs: 16
  rollout_steps: 256
  passes: 4
  num_minibatches: 16
  gamma: 0.995 # with 0.999, episodes may still last until their time limit late in training
  gae_lambda: 0.95
model:
  learning_rate: 1e-3
  entropy_coef: 0.01
  schedules:
    entropy_coef:
      end: 0
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
