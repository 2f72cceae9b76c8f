"""Speed benchmarks. Run `python -m benchmarks.suite` from the repository root."""
