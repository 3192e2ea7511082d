"""`--check resume`: whether the job, stopped after a save and started again, goes on as it would have."""
