data:
  env: MiniGrid-DoorKey-5x5-v0
  total_steps: 99328 # 97 epochs
  passes: 4
  num_minibatches: 8
model:
  entropy_coef: 0.01
  network:
    shared: true
    hidden_sizes: [64]
