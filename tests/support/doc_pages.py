"""Carrying out a page of the docs as it is written."""


def apply_diff(path, diff):
    text = path.read_text()
    for hunk in diff.split("@@\n"):
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(True) if line[0] != other)
            for other in "+-"
        )
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)
