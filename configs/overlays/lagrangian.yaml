# Add --model.lagrangian.cost_limit, the most that an episode may cost on average. It is 25 unless a preset says so.
model:
  lagrangian: {}
