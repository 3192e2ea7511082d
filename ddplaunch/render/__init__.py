"""The wording of verdicts and findings, and what the commands show."""
