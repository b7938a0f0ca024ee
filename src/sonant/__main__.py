"""Runs the command line as `python -m sonant`."""

from sonant.cli.main import main

if __name__ == "__main__":
    main()
