data:
  env: Acrobot-v1
  total_steps: 499712 # 122 epochs
  num_envs: 16
  rollout_steps: 256
  num_minibatches: 8
  gae_lambda: 0.94
model:
  network:
    activation: relu
