"""Metered access to a model: its declared interface, the ledger, and the loop that queries it."""
