"""Manual schedules, and automatic schedulers whose parameters the user has edited."""
