"""Rank logs, the closing report, the live view and run records."""
