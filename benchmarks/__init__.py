"""Benchmarks. A topic is a module that defines `measure_figures()`, and `measure_speed()` for its timings alone."""
