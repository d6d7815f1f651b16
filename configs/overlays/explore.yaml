# A count bonus finds the reward, and self-imitation keeps it. Neither depends on the reward's scale.
data:
  normalize_advantages: true
  replay:
    batch_size: 256
    updates: 20
    min_size: 1
model:
  signals:
    count:
      relative_weight: 0.5
  schedules:
    signals.count.relative_weight: # the run ends on the env's reward alone
      end: 0.0
      fraction: 0.7
