"""The commands: flags in, a frozen JobSpec out."""
