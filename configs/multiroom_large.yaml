base: overlays/classic
data:
  env: MiniGrid-MultiRoom-N6-v0
  env_kwargs:
    minNumRooms: 7
    maxNumRooms: 7
    maxRoomSize: 8
  total_steps: 1198080 # 585 epochs
  num_envs: 16
  passes: 4
  num_minibatches: 8
  replay:
    batch_size: 256
    updates: 20
    min_size: 1
model:
  learning_rate: 5e-4
  anneal: false
  entropy_coef: 0.01
  network:
    image_layout: flat
  signals:
    count:
      power: 0 # every episode has new rooms, so only the visits within it matter
