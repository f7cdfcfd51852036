format_version: 2
algo: mbpo
preset: lookahead
seed: 1
offline_updates: 0
steps: 285
warmup_steps: 200
warmup_policy: null
learning: inline
warmup_episode_steps: 100
episode_patience: 100
epoch_length: 20
real_pool_size: 1000000
threads: 1
device: auto
jit: true
callbacks: []
env:
  id: InvertedPendulum-v5
  kwargs: {}
  termination: learned
  reward: learned
  objective: null
  audit: true
  observations: all
  wrappers: []
  action_repeat: 1
  history: 1
  physical: false
  single_instance: false
  seeded: true
dataset:
  path: null
  ends: null
  actions: auto
  holdout_ratio: auto
  action_low: null
  action_high: null
eval:
  episodes: 2
  max_steps: 20
agent:
  cls: null
  kwargs: {}
  lookahead: 5
  critic_utd: 1.0
  actor_utd: tied
  actor_delay: 1
  update_every: 5
  num_critics: 2
  target_subset: 2
  backup: soft
  ignore_terminals: false
  actor_q: mean
  hidden: [16, 16]
  batch_size: 32
  actor_lr: 0.001
  critic_lr: 0.001
  alpha_lr: 0.001
  discount: 0.997
  discount_ramp: 25000
  tau: 0.05
  target_update_interval: 1
  reward_scale: 1.0
  alpha: 0.1
  learn_alpha: true
  max_alpha: null
  target_entropy: auto
  action_prior: uniform
  load: null
  action_noise: white
  normalize_observations: true
  critic_layer_norm: true
  critic_dropout: 0.0
  critic_rows: mixed
  critic_groups: 1
  group_batches: separate
  actor_head_scale: 0.02
  critic_head_scale: 0.0001
  priority: false
  priority_exponent: 0.6
  importance_exponent: 0.0
model:
  num_networks: 4
  num_elites: 3
  hidden_dim: 16
  hidden_layers: 2
  residual: true
  train_freq: 20
  overlap: true
  fit_every: 1
  batch_size: 32
  lr: 0.006
  anneal_lr: true
  weight_decay_scale: 1.0
  holdout_ratio: 0.05
  max_holdout: 500
  patience: 50
  min_improvement: 0.01
  max_steps: 100
  max_seconds: null
  normalize_targets: true
  noise: calibrated
  recent_share: 0.25
  predict_delta: true
  save_every: null
  load: null
  freeze: false
  imported:
    activation: null
    predict_delta: null
    normalize: null
  cls: null
  kwargs: {}
rollout:
  real_ratio: 0.0
  auto_errors: [0.03, 0.09]
  auto_ratios: [0.05, 0.95]
  schedule: [0, 0, 20, 20]
  batch_size: 20
  retain_epochs: 0
  repeats: 1
  max_disagreement: null
  deterministic: false
  lookahead_noise: 1.2
  penalty: 0.0
  uniform_actions: false
  cls: null
  kwargs: {}
log:
  gradient_norms: false
  q_bias_every: null
  q_bias_states: 1000
  exploration_every: null
  trajectory_every: null
  trajectory_length: 50
  wandb_project: null
optimizer:
  kind: adam
  momentum: 0.0
  weight_decay: 0.0
  clip: none
  clip_at: 1.0
  schedule: steps
  scheduled: both
  decay_updates: null
  milestones: [8000, 16000, 23000, 40000]
  decay: 0.67
explore:
  candidates: 1
  kind: sample
  std_scale: 1.0
  noise_std: 0.1
  in_updates: false
