steps: 60_000
warmup_steps: 2000
