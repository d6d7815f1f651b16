data:
  env: HalfCheetah-v5
  total_steps: 999424 # 488 epochs
