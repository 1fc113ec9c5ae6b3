"""Errors, units, files and records: what every other part needs. No torch here."""
