# CQL with the critics' step first, for the weight rules that cql.rule chooses from.
# The `online` parts apply under cql.online=true.
paper:
  agent:
    alpha: 0.2
    actor_q: min
    backup: plain
    actor_head_scale: 3e-3
    critic_head_scale: 3e-3
  cql:
    weight: 5
    order: critics_first
fast:
  agent.alpha_lr: 1e-3
  cql.samples: 3
paper online:
  offline_updates: 0
  steps: 1_000_000
  warmup_steps: 10_000
  agent.backup: soft
fast online:
  steps: 20_000
  warmup_steps: 1000
  epoch_length: 1000
debug online:
  steps: 400
  warmup_steps: 200
