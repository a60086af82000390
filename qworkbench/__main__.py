"""`python -m qworkbench` is the `qworkbench` command."""

from qworkbench.cli import main

main()
