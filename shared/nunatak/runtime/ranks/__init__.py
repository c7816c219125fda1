"""Starting the ranks of a run, talking between them, and noticing when one fails."""
