data:
  env: CartPole-v1
  total_steps: 40960
model:
  network:
    value_head:
      class_path: own_critic.Quantiles
      init_args: {quantiles: 16}
