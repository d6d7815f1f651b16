"""The policy: encoders, the actor and critic, action distributions and normalisers."""
