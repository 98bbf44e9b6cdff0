"""Finds out which files a sample is decoded from, as a compiler notes its dependencies."""
