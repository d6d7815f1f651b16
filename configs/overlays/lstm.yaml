model:
  network:
    memory: lstm
