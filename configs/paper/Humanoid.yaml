# Humanoid as in the code of Janner et al. (2019). Keys not given here keep the schema's defaults.
steps: 300_000
env:
  observations: positions_velocities
agent:
  critic_utd: 20
  target_entropy: -2
model:
  hidden_dim: 400
  train_freq: 1000
rollout:
  schedule: [20, 300, 1, 25]
  retain_epochs: 5
