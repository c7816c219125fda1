"""What a recipe's train.py, decode.py and preparation steps call."""
