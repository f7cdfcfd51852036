# InvertedPendulum as in the code of Janner et al. (2019). Keys not given here keep the schema's defaults.
steps: 20_000
warmup_steps: 500
epoch_length: 250
agent:
  critic_utd: 10
  target_entropy: -0.05
rollout:
  schedule: [1, 15, 1, 1]
