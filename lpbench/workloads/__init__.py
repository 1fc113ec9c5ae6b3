"""Cases, their inputs, and the suites that name them."""
