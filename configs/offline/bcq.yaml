# Batch-Constrained Q-learning (Fujimoto et al., 2019).
paper:
  agent:
    hidden: [400, 300]
    batch_size: 100
    actor_lr: 1e-3
    critic_lr: 1e-3
fast:
  vae.hidden: [128, 128]
debug:
  vae.hidden: [32, 32]
