"""The config schema, presets and overrides."""
