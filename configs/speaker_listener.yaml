data:
  env: mpe2.simple_speaker_listener_v4.parallel_env
  multi_agent:
    method: happo
  total_steps: 998400 # 312 epochs
  num_envs: 32
  rollout_steps: 100
  passes: 5
  gamma: 0.95
model:
  entropy_coef: 0.01
