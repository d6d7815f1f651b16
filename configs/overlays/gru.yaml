model:
  network:
    memory: gru
