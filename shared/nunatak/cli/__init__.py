"""The `nunatak` commands."""
