base: overlays/classic
data:
  env: FrozenLake8x8-v1
  env_kwargs:
    is_slippery: false
  total_steps: 59392 # 29 epochs
  num_envs: 16
  passes: 4
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
