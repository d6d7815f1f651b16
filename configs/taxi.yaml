# Taxi gives its action masks in the info.
data:
  env: Taxi-v4
  total_steps: 299008 # 292 epochs
model:
  entropy_coef: 0.01
