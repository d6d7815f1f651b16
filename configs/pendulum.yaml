base: overlays/classic
data:
  env: Pendulum-v1
  total_steps: 99328 # 97 epochs
  num_minibatches: 8
  gamma: 0.97
  gae_lambda: 0.9
model:
  entropy_coef: 0.01
