"""Looks into the user's objects, code and random generators, without running that code."""
