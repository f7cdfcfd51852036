# MOPO (Yu et al., 2020), with OfflineRL-Kit's settings for the medium datasets.
paper:
  offline_updates: 3_000_000
  agent:
    actor_lr: 1e-4
    alpha_lr: 1e-4
    max_alpha: 1
  model:
    train_freq: 1000
    max_holdout: 1000
    patience: 5
  optimizer:
    schedule: cosine
    scheduled: actor
  rollout:
    real_ratio: 0.05
    batch_size: 50_000
    schedule: [0, 0, 5, 5]
    penalty: 0.5
paper Hopper:
  rollout.penalty: 5
fast:
  agent.alpha_lr: 1e-3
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
