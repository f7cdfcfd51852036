# DQfD's margin loss (Hester et al., 2018) on TD3, as Kumar et al. (2019) run it.
paper:
  agent:
    hidden: [400, 300]
    batch_size: 100
    actor_lr: 1e-3
    critic_lr: 1e-3
    actor_delay: 2
  dqfd:
    weight: 0.5
    margin: 10
fast:
  vae.hidden: [128, 128]
debug:
  vae.hidden: [32, 32]
