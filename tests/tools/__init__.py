"""Programs for developers: benchmarks, long runs, fuzzing and sizing. Run one as `python -m tests.tools.NAME`.

- `publish_sweep` and `install_sweep` interrupt every line of a step. They use a folder, and so miss the locks in
  network clients.
- `mutation` breaks the digest, verification, commit and undo, but not the Triton kernels or the digest inside the
  diff's scan.
- `kills` and `chaos` kill and freeze processes, `long_run` looks for leaks, and `fuzz` fuzzes the readers of stored
  data.
- `engine_pause` measures a real engine's pause, after `make peers`, and `sizing` checks the sizing formulas of
  docs/guides/production.md.
"""
