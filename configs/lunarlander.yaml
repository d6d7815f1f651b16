base: overlays/classic
data:
  env: LunarLander-v3
  total_steps: 999424 # 244 epochs
  num_envs: 16
  rollout_steps: 256
  passes: 4
  num_minibatches: 16
  gamma: 0.995 # with 0.999, episodes may still last until their time limit late in training
model:
  entropy_coef: 0.01
  schedules:
    entropy_coef:
      end: 0
