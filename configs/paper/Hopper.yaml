# Hopper as in the code of Janner et al. (2019). Keys not given here keep the schema's defaults.
steps: 125_000
agent:
  critic_utd: 20
  target_entropy: -1
rollout:
  schedule: [20, 150, 1, 15]
