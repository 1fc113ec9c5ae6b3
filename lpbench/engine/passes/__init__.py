"""The passes over the schedule: checking and metering, then timing."""
