# Taxi gives its action masks in the info.
base: overlays/classic
data:
  env: Taxi-v4
  total_steps: 399360 # 195 epochs
  num_envs: 16
  passes: 4
model:
  entropy_coef: 0.05 # with less, it settles on detours
