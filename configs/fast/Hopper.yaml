steps: 60_000
warmup_steps: 2000
# Standing still pays. Correlated noise, a longer horizon and longer rollouts get the agent to hop.
agent:
  action_noise: pink
  discount: 0.995
rollout:
  schedule: [0, 10, 1, 5]
  batch_size: 10_000
