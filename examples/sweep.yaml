# wandb sweep examples/sweep.yaml, and then the `wandb agent` line that it prints, with the venv active.
# A parameter is any config key. Each trial gets its own folder under runs/, so `report` can compare them too.
project: lit_ppo
method: bayes
run_cap: 30
metric:
  name: eval/return
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - -m
  - lit_ppo
  - fit
  - --config=pendulum
  - ${args}
parameters:
  model.learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  model.target_kl:
    values: [null, 0.02]
  model.anneal_clip:
    values: [true, false]
  model.network.hidden_sizes:
    values: [[64, 64], [128, 128]]
  data.gamma:
    values: [0.9, 0.95, 0.99]
  data.passes:
    values: [4, 10]
