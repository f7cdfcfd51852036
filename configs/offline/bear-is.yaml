# BEAR with each TD error weighted by 1/β(a|s), from the code of Kumar et al. (2019).
paper:
  agent:
    hidden: [400, 300]
    batch_size: 100
    actor_lr: 1e-3
    critic_lr: 1e-3
  bear:
    samples: 5
    bootstrap: false
    spread_weight: 0
    importance_weights: true
    multiplier: 100
paper Walker2d:
  bear:
    constraint: gaussian
    sigma: 20
fast:
  vae.hidden: [128, 128]
  bear.warmup_updates: 2000
debug:
  vae.hidden: [32, 32]
  bear.warmup_updates: 50
