"""All code that imports k2.

k2's wheels are tied to one torch build, so this folder may run in an environment of its own.
It needs torch (1.13 or newer) and k2 alone, imports nothing from nunatak, and is valid Python 3.9.
"""
