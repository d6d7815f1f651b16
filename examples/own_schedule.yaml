data:
  env: CartPole-v1
  total_steps: 40960
  passes: 6
model:
  learning_rate: 0.002 # each schedule peaks at the configured value
  entropy_coef: 0.02
  schedules:
    learning_rate: own_schedule.WarmupCosine
    entropy_coef:
      class_path: own_schedule.WarmupCosine
      init_args: {warmup: 0.2, end: 0.1}
