"""Checks against other tools, each in an environment of its own. `make interop` installs them and runs these."""
