"""Programs for developers: benchmarks, long runs, fuzzing and sizing. Run one as `python -m tests.tools.NAME`."""
