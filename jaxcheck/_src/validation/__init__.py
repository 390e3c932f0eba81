"""Tests of the user's draws, data, statistics and precision."""
