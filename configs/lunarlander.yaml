data:
  env: LunarLander-v3
  total_steps: 999424 # 244 epochs
  num_envs: 16
  rollout_steps: 256
  passes: 4
  num_minibatches: 16
  gamma: 0.999
  gae_lambda: 0.98
model:
  entropy_coef: 0.01
