"""The training loop and what it drives: collection, imagination, evaluation, checkpoints and logs."""
