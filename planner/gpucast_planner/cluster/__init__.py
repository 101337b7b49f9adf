"""Answers about the cluster that people already have."""
