"""The `worker-cache` command. Only `warm` imports torch."""
