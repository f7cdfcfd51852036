base:
  env: HalfCheetah-v4
  steps: 10_000
grid:
  utd: [1, 5, 20]
  rollout.real_ratio: [0.05, 1]
  seed: [0, 1, 2]
