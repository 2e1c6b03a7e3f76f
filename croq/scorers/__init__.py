"""Scorers turn questions into a score, and optionally features, for each option."""
