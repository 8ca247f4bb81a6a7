"""Checks. Each gives a verdict with its evidence."""
