"""The parent's side of every command that needs workers. No torch here."""
