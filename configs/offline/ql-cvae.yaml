# Q-learning with a conditional VAE as its policy, a baseline of Wang et al. (2023).
paper:
  agent:
    hidden: [256, 256, 256]
    batch_size: 100
    backup: plain
  vae:
    hidden: [500, 500]
    lr: 3e-4
fast:
  vae:
    hidden: [128, 128]
    lr: 1e-3
  ql_cvae.q_weight: 1
debug:
  vae.hidden: [32, 32]
  ql_cvae.average_start: 50
