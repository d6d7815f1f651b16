# Name the suit of the card from 32 steps ago. A return of 1 is no mistake, and guessing gets -0.5.
base: overlays/classic
data:
  env: popgym-RepeatPreviousMedium-v0
  total_steps: 249856 # 61 epochs
  num_envs: 32
  rollout_steps: 128
  chunk_length: 64
  passes: 3
  num_minibatches: 8
  gamma: 0.5 # an action earns only its own step's reward
model:
  network:
    memory: attention
