data:
  env: curriculum.Homing
  total_steps: 40960
  passes: 6
  gamma: 0.95
  rollout_source:
    class_path: curriculum.Curriculum
    init_args: {threshold: 0.7}
model:
  entropy_coef: 0.01
