data:
  env: CartPole-v1
  total_steps: 65536
  passes: 1 # as in the paper: it is the auxiliary phase that reuses the data
  num_minibatches: 32
  batch_sources:
    phasic:
      class_path: phasic.AuxiliaryPhase
      init_args: {every: 8, passes: 4}
model:
  learning_rate: 0.002
  entropy_coef: 0.01
