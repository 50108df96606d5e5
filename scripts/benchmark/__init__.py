"""Times the trainer beside its peers. Started by scripts/benchmark.sh."""
