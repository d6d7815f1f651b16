# The settings of overlays/self_play, for half as long. Nothing is hidden, so the greedy policy is scored.
base: overlays/classic
data:
  env: pettingzoo.classic.tictactoe.tictactoe.raw_env
  total_steps: 499712 # 122 epochs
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
