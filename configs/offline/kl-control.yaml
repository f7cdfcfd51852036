# KL-Control (Jaques et al., 2019), as Kumar et al. (2019) run it.
paper:
  agent:
    hidden: [400, 300]
    batch_size: 100
    actor_lr: 1e-3
    critic_lr: 1e-3
    actor_delay: 2
    discount: 0.98
