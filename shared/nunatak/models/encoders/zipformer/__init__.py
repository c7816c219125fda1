"""The Zipformer encoder (Yao et al., 2024, arXiv:2310.11230), with the shapes of icefall's weights.

`encoder` joins the stacks, and is the place to start reading.
"""
