# Ant as in the code of Janner et al. (2019). Keys not given here keep the schema's defaults.
steps: 300_000
env:
  observations: positions_velocities
agent:
  critic_utd: 20
  target_entropy: -4
rollout:
  schedule: [20, 100, 1, 25]
