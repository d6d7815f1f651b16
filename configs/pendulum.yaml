data:
  env: Pendulum-v1
  total_steps: 99328 # 97 epochs
  num_minibatches: 8
