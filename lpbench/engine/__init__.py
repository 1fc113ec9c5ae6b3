"""The rounds of a run or a gate, git revisions, calibration and bisection."""
