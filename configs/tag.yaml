# Three adversaries share one policy, and chase an agent that has another.
data:
  env: mpe2.simple_tag_v4.parallel_env
  total_steps: 499200 # 156 epochs
  num_envs: 32
  rollout_steps: 100
  passes: 5
  gamma: 0.95
model:
  entropy_coef: 0.01
