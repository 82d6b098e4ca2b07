"""Arrays, checks, errors, threads and progress. Nothing here knows of a chain."""
