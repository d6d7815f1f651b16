data:
  env: Pendulum-v1
  total_steps: 100352 # 49 epochs
