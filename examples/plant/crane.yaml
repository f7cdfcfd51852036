# What is known of the crane. It serves learning from its log, and the trial.
dataset:
  columns:
    observations: [position, speed, sway, sway rate, target]
    actions: [drive]
    time: time
  action_low: -100
  action_high: 100
env:
  objective: crane:delivery
  cost: crane:swaying
cost_limit: 1
eval:
  max_steps: 200  # the episode that the limit is for
