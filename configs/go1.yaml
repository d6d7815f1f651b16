# MuJoCo Playground's Go1 follows a joystick's commands. The critic also sees privileged_state. It needs the envpool extra.
data:
  env: envpool:Go1JoystickFlatTerrain-v1
  total_steps: 4096000 # 2,000 epochs
  num_envs: 64
  rollout_steps: 32
  rollout_source: staggered
  gamma: 0.97
  # The env clips its reward at 0, which is all that a first clumsy gait earns, so that reward teaches standing still.
  reward_weight: 0
model:
  learning_rate: 1e-3
  entropy_coef: 0.005
  schedules:
    entropy_coef: {end: 0, fraction: 0.4}
  network:
    log_std_init: -1.3
  signals:
    shaping: # the same terms without the clip, and three of them raised
      weight: 0.02 # a step's seconds, as in the env
      terms:
        reward_tracking_lin_vel: 4
        reward_tracking_ang_vel: 2
        reward_pose: 3
        reward_action_rate: 1
        reward_ang_vel_xy: 1
        reward_dof_pos_limits: 1
        reward_energy: 1
        reward_feet_air_time: 1
        reward_feet_clearance: 1
        reward_feet_height: 1
        reward_feet_slip: 1
        reward_lin_vel_z: 1
        reward_orientation: 1
        reward_stand_still: 1
        reward_termination: 1
        reward_torques: 1
