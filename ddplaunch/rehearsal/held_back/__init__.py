"""Keeps a rehearsal's runs from trackers, and its uploads from stores. The script's calls still work."""

# These are for Pythons that the hooks miss, as under `python -I`. A mode that the script passes overrides them.
VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
