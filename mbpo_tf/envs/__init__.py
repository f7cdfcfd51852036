"""Making, checking and wrapping environments."""
