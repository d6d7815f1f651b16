# The cart is paid for being far to the right, and each step past x = 0.5 costs 1.
base: overlays/classic
data:
  env: CartPole-v1
  env_kwargs:
    max_episode_steps: 100
  wrappers: [lit_ppo.envs.wrappers.PayForPosition]
  total_steps: 384000 # 120 epochs
  num_envs: 32 # and so 32 episodes an epoch for the multiplier to go by
  rollout_steps: 100
  passes: 4
  num_minibatches: 8
model:
  lagrangian:
    cost_limit: 20
