data:
  env: CartPole-v1
  total_steps: 98304
  passes: 4
