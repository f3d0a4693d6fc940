"""What every layer uses: errors, units, files, variables and secrets."""
