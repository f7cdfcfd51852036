# Walker2d as in the code of Janner et al. (2019). Keys not given here keep the schema's defaults.
steps: 300_000
agent:
  critic_utd: 20
  target_entropy: -3
rollout:
  schedule: [20, 150, 1, 1]
