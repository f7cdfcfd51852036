# Behaviour cloning with BCQ's VAE.
paper:
  agent.batch_size: 100
fast:
  agent.batch_size: 512
  vae:
    hidden: [128, 128]
    lr: 3e-4
fast Pendulum:
  offline_updates: 20_000
  epoch_length: 2000
debug:
  vae.hidden: [32, 32]
