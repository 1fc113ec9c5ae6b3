"""Starting workers, asking them and ending them. No torch here."""
