data:
  env: LunarLander-v3
  total_steps: 999424 # 488 epochs
