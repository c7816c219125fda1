"""Language modelling: its flags, its text and its loss."""
