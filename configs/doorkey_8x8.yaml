data:
  env: MiniGrid-DoorKey-8x8-v0
  total_steps: 399360 # 195 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 4
  gamma: 0.99
  gae_lambda: 0.95
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    hidden_sizes: [64, 64]
    activation: tanh
    layer_norm: false
    image_layout: flat
  sil:
    coef: 1.0 # used with overlays/sil
