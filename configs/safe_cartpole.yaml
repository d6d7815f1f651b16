# The cart is paid for being far to the right, and each step past x = 1 costs 1.
data:
  env: CartPole-v1
  env_kwargs:
    max_episode_steps: 200
  wrappers: [lit_ppo.envs.wrappers.PayForPosition]
  total_steps: 198656 # 97 epochs
  num_envs: 16
  passes: 4
model:
  lagrangian:
    cost_limit: 25
