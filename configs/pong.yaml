# The preprocessing of Mnih et al. 2015 and the settings of Schulman et al. 2017. Logged scores are not clipped.
base: overlays/classic
data:
  env: ALE/Pong-v5
  env_kwargs: {frameskip: 1, repeat_action_probability: 0.0}
  wrappers:
    - gymnasium.wrappers.AtariPreprocessing # up to 30 no-ops, 4 frames a step, grey, 84 x 84
    - class_path: gymnasium.wrappers.FrameStackObservation
      init_args: {stack_size: 4}
  vectorization: async
  total_steps: 9999360 # 9,765 epochs
  passes: 3
  sign_rewards: true
model:
  learning_rate: 2.5e-4
  clip_range: 0.1
  anneal_clip: true
  entropy_coef: 0.01
  value_coef: 1.0
  normalize_values: false
  network:
    shared: true
    hidden_sizes: []
