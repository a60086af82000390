"""What every other package uses: errors, progress, files and tables."""
