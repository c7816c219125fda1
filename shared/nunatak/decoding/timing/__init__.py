"""Word times, and the seams between the windows of a long recording."""
