# Every step pays -1 until the car reaches the flag, which random actions do not.
data:
  env: MountainCar-v0
  total_steps: 102400
  gae_lambda: 0.98
  passes: 4
model:
  learning_rate: 0.002
  signals:
    curiosity:
      class_path: own_signal.Curiosity
      init_args: {weight: 0.3}
