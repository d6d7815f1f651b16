# CartPole without the two velocities, which the policy has to work out from what it remembers.
data:
  env: CartPole-v1
  wrappers:
    - class_path: lit_ppo.envs.wrappers.KeepIndices
      init_args: {indices: [0, 2]}
  total_steps: 99328 # 97 epochs
  num_envs: 8
  passes: 10
  num_minibatches: 4
  gamma: 0.997 # far-sighted enough to see the cart drifting off the track
  gae_lambda: 0.95
model:
  learning_rate: 1e-3
  anneal_clip: true
  entropy_coef: 0.03
  network:
    memory: gru
    hidden_sizes: [64]
    activation: relu
    layer_norm: false
