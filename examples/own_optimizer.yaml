data:
  env: CartPole-v1
  total_steps: 40960
  passes: 6
model:
  learning_rate: 0.001
  entropy_coef: 0.01
  optimizer:
    class_path: own_optimizer.muon_and_adam
    init_args: {momentum: 0.9}
