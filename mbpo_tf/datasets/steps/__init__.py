"""From a `Log` to a `Dataset`. `assembling` calls `ordering`, `stretches`, `alignment` and `endings` in turn."""
