steps: 30_000
warmup_steps: 2000
# A cheetah that flips stays on its back. If most of the warm-up is spent there, it can learn to run that way.
warmup_episode_steps: 100
