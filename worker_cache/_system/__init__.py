"""Calls to the operating system: descriptors, locks, forks, processes, limits and free space."""
