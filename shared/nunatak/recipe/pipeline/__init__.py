"""The stages of a recipe: the flags of prepare.sh and run.sh, and the scripts that they call."""
