"""The commands besides launching, without importing any of them."""

COMMANDS = {
    "ps": "My jobs, running and recent.",
    "top": "A live view of a job, with a row for each rank.",
    "stacks": "Where every rank is now.",
    "profile": "Sample a job, and show its costliest lines.",
    "logs": "A run's output, for all ranks or one.",
    "stop": "Stop a job in good order.",
    "report": "A past run's closing report, stacks and logs.",
    "clean": "End ranks whose launcher is gone, torchrun's too.",
    "doctor": "Test this machine's GPUs, P2P and limits, or the network between nodes.",
}
