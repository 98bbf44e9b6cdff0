"""What users wrap their code in: datasets, streams and functions."""
