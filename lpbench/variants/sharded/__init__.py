"""A head whose vocabulary is split between the ranks of a process group."""
