"""Records in, a batch out. Threads, workers and the calling process all run the same batch maker."""
