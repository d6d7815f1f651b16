base: overlays/classic
data:
  env: Acrobot-v1
  total_steps: 499712 # 122 epochs
  num_envs: 16
  rollout_steps: 256
  passes: 10
  num_minibatches: 8
  gae_lambda: 0.85
model:
  learning_rate: 2e-3
