"""Timings beside other software, and simulation studies. Each module rewrites its table in the docs."""
