data:
  env: CartPole-v1
  total_steps: 40960
  passes: 6
model:
  entropy_coef: 0.01
  estimator:
    class_path: own_estimator.VTrace
    init_args: {max_rho: 1.0, max_c: 1.0}
