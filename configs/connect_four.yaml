base: overlays/classic
data:
  env: pettingzoo.classic.connect_four.connect_four.raw_env
  total_steps: 3686400 # 900 epochs
  num_envs: 64
  rollout_steps: 64
  passes: 2
  num_minibatches: 8
  gamma: 0.9 # a win is worth more now than later, and a loss less, so threats are taken and blocked at once
  gae_lambda: 0.8
model:
  learning_rate: 2e-3
  entropy_coef: 0.2 # with less, play narrows to a few lines, and misses plain threats outside them
  schedules:
    entropy_coef:
      end: 0.08
  normalize_observations: false
  network:
    encoder: board
    hidden_sizes: []
    shared: true
evaluation:
  episodes: 128
