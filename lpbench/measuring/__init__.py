"""Worker processes, clocks, memory meters and devices."""
