"""Proofs that no attack can succeed: bound propagation, and randomised smoothing."""
