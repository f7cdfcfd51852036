# Randomized Ensembled Double Q-learning (Chen et al., 2021).
agent:
  num_critics: 10
  critic_utd: 20
  actor_utd: 1
rollout:
  real_ratio: 1
