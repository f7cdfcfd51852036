# Behaviour cloning with BCQ's VAE.
paper:
  agent.batch_size: 100
fast:
  vae.hidden: [128, 128]
debug:
  vae.hidden: [32, 32]
