# From this folder: mbpo-train --config rig.yaml
env:
  id: rig:Rig-v0
  physical: true
  history: 2  # two angles give the velocity, and the action between them is the torque that comes late
  termination: never
steps: 3000
warmup_steps: 400
warmup_policy: pink
epoch_length: 400
agent:
  action_noise: pink
  discount: 0.99
