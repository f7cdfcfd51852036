# Added to the preset by --load-model: the agent first learns inside the model, and keeps to what the model knows.
offline_updates: 5000
rollout.penalty: auto
