"""From a config to a run: the only wiring."""
