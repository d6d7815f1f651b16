data:
  env: MiniGrid-DoorKey-5x5-v0
  total_steps: 99328 # 97 epochs
  passes: 4
  num_minibatches: 8
model:
  network:
    hidden_sizes: [64]
