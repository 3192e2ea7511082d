"""All that runs inside a rank. Standard library only, plus the torch that the script imported."""
