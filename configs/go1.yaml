# MuJoCo Playground's Go1 follows a joystick's commands. The critic also sees privileged_state. It needs the envpool
# extra, and about 7 GiB of memory. It is overlays/robot, tuned for the few steps that a CPU can give it.
base: overlays/classic
data:
  env: envpool:Go1JoystickFlatTerrain-v1
  num_envs: 128
  total_steps: 3072000 # 1,000 epochs. In a longer run the noise keeps growing, and the gait is lost.
  rollout_steps: 24
  passes: 5
  num_minibatches: 4
  rollout_source: staggered
  gamma: 0.98
model:
  learning_rate: 1e-3
  schedules:
    learning_rate:
      class_path: adaptive_kl
      init_args: {target: 0.04} # in trials with smaller steps, the robot did not learn to walk
  entropy_coef: 0.015
  value_coef: 1.0
  max_grad_norm: 1.0
  network:
    hidden_sizes: [128, 128, 128]
    activation: elu
    log_std_init: -1.3 # the env clips its reward at 0, which is all that noisier actions earn
