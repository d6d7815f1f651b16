# Two ranks on one machine. Each rolls its own data.num_envs envs, so an epoch holds twice the steps.
trainer:
  strategy: ddp
  devices: 2
