"""Tests of the plots, the widgets and the launcher."""
