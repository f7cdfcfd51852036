"""Sweeps, launchers, statistics and plots. It reads run folders only, and never imports TensorFlow."""
