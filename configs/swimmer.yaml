data:
  env: Swimmer-v5
  total_steps: 999424 # 488 epochs
  gamma: 0.9999 # with a shorter horizon, one strong stroke earns more than swimming
  gae_lambda: 0.98
