# Conservative Q-Learning (Kumar et al., 2020), as its authors run it on MuJoCo.
paper:
  agent:
    hidden: [256, 256, 256]
    actor_lr: 1e-4
    alpha_lr: 1e-4
    actor_q: min
    backup: plain
  cql:
    weight: 5
    cloning_updates: 40_000
fast:
  agent.alpha_lr: 1e-3
  cql:
    samples: 3
    cloning_updates: 1000
debug:
  cql.cloning_updates: 50
