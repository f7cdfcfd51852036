# Soft Actor-Critic (Haarnoja et al., 2018).
agent:
  critic_utd: 1
rollout:
  real_ratio: 1
