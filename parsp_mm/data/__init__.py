"""Rows, tasks, and what a metric is."""
