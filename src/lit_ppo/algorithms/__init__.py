"""Returns, losses, targets, optimisers and schedules. Nothing here knows of Lightning or of envs."""
