"""The flags and scripts of icefall's Zipformer recipe, turned into ours."""
