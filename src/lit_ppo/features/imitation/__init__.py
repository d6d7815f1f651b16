"""The prioritised replay buffer, and self-imitation's use of it."""
