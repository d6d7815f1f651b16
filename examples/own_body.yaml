# CartPole without the two velocities, which the policy has to work out from what it remembers.
data:
  env: CartPole-v1
  wrappers:
    - class_path: lit_ppo.envs.wrappers.KeepIndices
      init_args: {indices: [0, 2]}
  total_steps: 61440
  passes: 6
  chunk_length: 8
model:
  learning_rate: 0.002
  entropy_coef: 0.01
  network:
    memory: gru
    memory_size: 32
    body:
      class_path: own_body.MixtureOfExperts
      init_args: {experts: 4}
    hidden_sizes: [32]
