data:
  env: CartPole-v1
  total_steps: 98304 # 48 epochs, or 24 on two ranks
