"""A user's own corpus, in any of the usual forms, recognised by its content."""
