"""The ops. Each is written once as `record_x`, and `run_x` is derived from it."""
