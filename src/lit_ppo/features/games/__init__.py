"""Turn-based games: PettingZoo's `AECEnv` and OpenSpiel, their returns, self-play and its evaluation."""
