base: overlays/classic
data:
  env: mpe2.simple_speaker_listener_v4.parallel_env
  multi_agent:
    method: happo
  total_steps: 998400 # 312 epochs
  num_envs: 32
  rollout_steps: 100
  passes: 8
  gamma: 0.9
  gae_lambda: 0.5 # a word counts for one step, and later rewards would only drown it
model:
  learning_rate: 3e-3
  entropy_coef: 0.1 # with less, the speaker may settle on one word for two goals
