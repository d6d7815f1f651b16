"""An epoch's loop: stepping the envs, cutting minibatches, episode statistics and evaluation."""
