base: overlays/classic
data:
  env: Ant-v5
  env_kwargs:
    include_cfrc_ext_in_observation: false # as in Ant-v4: 27 observations, without the 78 contact forces
  total_steps: 999424 # 488 epochs
  num_envs: 16
  rollout_steps: 128
  num_minibatches: 4
  gamma: 0.98
  gae_lambda: 0.85
model:
  learning_rate: 4e-4
  network:
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -1.5
