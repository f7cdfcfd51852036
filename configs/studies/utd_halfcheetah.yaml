# What do more updates per real step buy early in HalfCheetah? See docs/studies.md.
base:
  env: HalfCheetah-v4
  steps: 5000
  epoch_length: 500
grid:
  utd: [1, 2, 4]
  seed: [0, 1, 2]
