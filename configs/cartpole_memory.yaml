# CartPole without the two velocities, which the policy has to work out from what it remembers.
base: overlays/classic
data:
  env: CartPole-v1
  wrappers:
    - class_path: lit_ppo.envs.wrappers.KeepIndices
      init_args: {indices: [0, 2]}
  total_steps: 99328 # 97 epochs
  gamma: 0.997 # far-sighted enough to see the cart drifting off the track
  gae_lambda: 0.95
model:
  anneal_clip: true
  entropy_coef: 0.03
  network:
    memory: gru
    hidden_sizes: [64]
    activation: relu
