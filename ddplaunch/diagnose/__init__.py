"""Detectors: from a snapshot of the ranks to verdicts and findings, as data. No I/O, no clock."""
