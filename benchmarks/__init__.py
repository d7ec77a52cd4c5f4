"""Benchmarks and stress runs. All load goes to loopback, and each run ends by itself."""
