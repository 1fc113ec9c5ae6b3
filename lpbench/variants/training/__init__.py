"""The built-in variants for training. Each is the function of its name, in the file of its name."""
