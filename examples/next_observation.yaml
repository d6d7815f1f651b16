data:
  env: CartPole-v1
  total_steps: 40960
  passes: 6
model:
  entropy_coef: 0.01
  network:
    shared: true
  extra_losses:
    next_observation:
      class_path: next_observation.NextObservation
      init_args: {weight: 0.5}
