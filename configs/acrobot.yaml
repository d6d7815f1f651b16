data:
  env: Acrobot-v1
  total_steps: 499712 # 122 epochs
  num_envs: 16
  rollout_steps: 256
  passes: 4
  num_minibatches: 16
  gae_lambda: 0.94
