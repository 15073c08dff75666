"""Trying candidates, judging them, and reporting the verdict."""
