"""Schedules that the user writes by hand, or adjusts."""
