# Three adversaries share one policy, and chase an agent that has another.
base: overlays/classic
data:
  env: mpe2.simple_tag_v4.parallel_env
  total_steps: 499200 # 312 epochs
  num_envs: 16
  rollout_steps: 100
  passes: 5
  num_minibatches: 8
  gamma: 0.9
  gae_lambda: 0.8
model:
  learning_rate: 2e-3
  entropy_coef: 0.05 # with less, both teams soon stop exploring
