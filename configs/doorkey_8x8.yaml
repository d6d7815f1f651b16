base: overlays/classic
data:
  env: MiniGrid-DoorKey-8x8-v0
  total_steps: 399360 # 195 epochs
  num_envs: 16
  passes: 4
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    image_layout: flat
  sil:
    coef: 1.0 # used with overlays/sil
