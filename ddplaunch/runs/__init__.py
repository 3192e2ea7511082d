"""Run records, and the report and journal in them."""
