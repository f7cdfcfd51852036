"""Other projects' dynamics models, converted to ours with the same predictions."""
