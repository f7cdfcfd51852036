# Five model steps inside each update, on start states from 20-step rollouts. One setting for every task.
steps: 30_000
warmup_steps: 1000
agent:
  lookahead: 5
  hidden: [128, 128]
  batch_size: 128
  critic_utd: 1
  update_every: 5
  actor_lr: 1e-3
  critic_lr: 1e-3
  alpha_lr: 5e-3
  alpha: 1
  discount: 0.997
  discount_ramp: 25_000
  tau: 0.05
  actor_q: mean
  critic_layer_norm: true
  normalize_observations: true
  actor_head_scale: 0.02
  critic_head_scale: 1e-4
optimizer:
  schedule: steps
  milestones: [8000, 16_000, 23_000, 40_000]
  decay: 0.67
model:
  noise: calibrated
  num_networks: 4
  num_elites: 3
  hidden_dim: 128
  hidden_layers: 3
  residual: true
  overlap: true
  batch_size: 128
  lr: 6e-3
  anneal_lr: true
  normalize_targets: true
  train_freq: 125
  max_steps: 256
  patience: 50
  recent_share: 0.25
  holdout_ratio: 0.25
  max_holdout: 2500
rollout:
  real_ratio: 0
  schedule: [0, 0, 20, 20]
  batch_size: 1000
  retain_epochs: 0
log:
  q_bias_every: null
