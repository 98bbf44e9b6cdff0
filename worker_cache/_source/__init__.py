"""What is cached and what is live: a whole sample, or a pipeline that is split at its first random step."""
