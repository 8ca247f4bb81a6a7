"""Lets `python -m jaxrobust` run the command line."""

from jaxrobust.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
