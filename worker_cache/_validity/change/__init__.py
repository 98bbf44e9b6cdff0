"""Notices how a dataset has changed since it was wrapped."""
