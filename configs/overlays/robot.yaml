# rsl_rl's recipe for a batched simulator. docs/simulators.md maps its settings to these.
base: overlays/classic
data:
  rollout_steps: 24
  passes: 5
  num_minibatches: 4
  rollout_source: staggered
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
