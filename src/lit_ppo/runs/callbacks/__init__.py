"""What the `fit` command adds around training: evaluation, saving, stopping, progress and tracking."""
