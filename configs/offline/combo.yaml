# COMBO (Yu et al., 2021), with OfflineRL-Kit's settings for the medium datasets.
paper:
  agent:
    hidden: [256, 256, 256]
    actor_lr: 1e-4
    alpha_lr: 1e-4
    actor_q: min
    backup: plain
  cql:
    weight: 0.5
    order: actor_first
  model:
    train_freq: 1000
    max_holdout: 1000
    patience: 5
  optimizer:
    schedule: cosine
    scheduled: actor
  rollout:
    real_ratio: 0.5
    batch_size: 50_000
    schedule: [0, 0, 5, 5]
paper Hopper:
  cql.weight: 5
paper Walker2d:
  cql.weight: 5
  rollout.schedule: [0, 0, 1, 1]
fast:
  agent.alpha_lr: 1e-3
  cql.samples: 3
  model:
    num_networks: 5
    num_elites: 4
    hidden_dim: 160
    hidden_layers: 3
    normalize_targets: true
    max_steps: 10_000
  rollout.batch_size: 10_000
debug:
  model:
    num_networks: 3
    num_elites: 2
    hidden_dim: 32
    batch_size: 64
    train_freq: 50
    max_steps: 50
  rollout:
    schedule: [0, 0, 2, 2]
    batch_size: 500
