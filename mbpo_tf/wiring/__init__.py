"""From a config to a checked plan and its objects, and between those and a run folder."""
