base: overlays/classic
data:
  env: MiniGrid-DoorKey-5x5-v0
  total_steps: 99328 # 97 epochs
  passes: 4
  num_minibatches: 8
  gamma: 0.95
  # Most early rollouts earn nothing. Standardised, their advantages would be loud noise that drives the policy astray.
  normalize_advantages: false
  normalize_rewards: true
model:
  entropy_coef: 0.005
  network:
    hidden_sizes: [64]
