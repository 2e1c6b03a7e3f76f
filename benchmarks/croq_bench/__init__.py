"""Benchmarks of croq and its peers. Run them with `croq bench`."""
