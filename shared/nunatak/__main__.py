"""`python -m nunatak` is the `nunatak` command."""

from nunatak.cli.main import main

if __name__ == "__main__":
    main()
