"""Models for use outside nunatak."""
