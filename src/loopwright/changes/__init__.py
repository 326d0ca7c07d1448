"""Detects whether stored answers are those of the current agent, for batches and evaluations."""
