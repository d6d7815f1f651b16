# MuJoCo Playground's Go1 follows a joystick's commands. The critic also sees privileged_state. It needs the envpool
# extra. The settings are those of overlays/robot.
data:
  env: envpool:Go1JoystickFlatTerrain-v1
  num_envs: 128
  total_steps: 3072000 # 1,000 epochs
  rollout_steps: 24
  passes: 5
  num_minibatches: 4
  rollout_source: staggered
  gamma: 0.97
model:
  learning_rate: 1e-3
  schedules:
    learning_rate: adaptive_kl
  entropy_coef: 0.01
  value_coef: 1.0
  value_clip: 0.2
  max_grad_norm: 1.0
  network:
    hidden_sizes: [128, 128, 128]
    activation: elu
    log_std_init: -0.7
