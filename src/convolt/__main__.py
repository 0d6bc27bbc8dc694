"""`python -m convolt` is the `convolt` command."""

from convolt.cli import main

if __name__ == "__main__":
    main()
