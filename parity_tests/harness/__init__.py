"""Runs the same case in both frameworks, and judges the results."""
