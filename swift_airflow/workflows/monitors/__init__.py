"""The workflows of a `MonitorConfig`, which derive every path from it."""
