steps: 30_000
warmup_steps: 2000
