base: overlays/classic
data:
  env: CartPole-v1
  total_steps: 98304 # 96 epochs, or 48 on two ranks
  passes: 4
model:
  # Once every episode lasts 500 steps the advantages are noise. These two keep the policy from drifting on it.
  anneal_clip: true
  entropy_coef: 0.01
