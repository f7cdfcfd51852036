"""What a policy would earn, from a log alone, and whether that beats the log."""
