"""Verdicts, waivers, baselines and history, from run files alone."""
