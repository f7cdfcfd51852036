"""The dynamics ensemble: its network, fitting, stepping and files."""
