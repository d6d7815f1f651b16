data:
  env: Walker2d-v5
  total_steps: 999424 # 488 epochs
