"""Making envs, stepping them under any reset mode, and restoring them in mid-episode."""
