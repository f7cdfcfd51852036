"""Measurements that look at a run without changing it."""
