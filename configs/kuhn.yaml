# Kuhn poker, with the settings of overlays/self_play.
base: overlays/classic
data:
  env: openspiel:kuhn_poker
  total_steps: 999424 # 244 epochs
  num_envs: 128
  rollout_steps: 32
  passes: 3
  gamma: 1.0
  normalize_advantages: true
  multi_agent:
    agent_ids: true # in case the observation does not say whose it is
  self_play:
    share: 0.1
model:
  learning_rate: 2e-3
  entropy_coef: 0.2
  schedules:
    entropy_coef:
      end: 0.07
  extra_losses:
    magnet:
      weight: 0.4
      rate: 0.025
  network:
    hidden_sizes: [128, 128]
    activation: relu
    image_layout: flat
evaluation:
  episodes: 128
  deterministic: false # with hidden information the best policy is mixed
