steps: 75_000
warmup_steps: 2000
