data:
  env: CartPole-v1
  total_steps: 100000
  num_envs: 16
  passes: 4
  normalize_advantages: false  # each group has already done that
  rollout_source:
    class_path: grpo.Groups
    init_args: {size: 4}
model:
  network:
    value_head: none
