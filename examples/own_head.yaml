data:
  env: Pendulum-v1
  total_steps: 102400
  gamma: 0.95
  gae_lambda: 0.9
model:
  learning_rate: 0.002
  network:
    head:
      class_path: own_head.GaussianMixture
      init_args: {components: 3}
