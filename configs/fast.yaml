# Smaller networks, quicker learning rates and a fixed budget per refit. On its own, this is the setting for any task.
warmup_steps: 500
agent:
  hidden: [128, 128]
  critic_utd: 10
  actor_delay: 2
  actor_lr: 1e-3
  critic_lr: 1e-3
  alpha_lr: 1e-3
  alpha: 0.3
  tau: 0.01
  critic_layer_norm: true
  normalize_observations: true
model:
  num_networks: 4
  num_elites: 3
  hidden_dim: 160
  hidden_layers: 3
  batch_size: 128
  lr: 4e-3
  anneal_lr: true
  normalize_targets: true
  max_steps: 500
  patience: 50
  holdout_ratio: 0.1
  max_holdout: 1000
rollout:
  real_ratio: auto
  schedule: [0, 0, 1, 1]
  batch_size: 25_000
