steps: 75_000
warmup_steps: 2000
agent:
  action_noise: pink
rollout:
  schedule: [0, 20, 1, 3]
  batch_size: 15_000
