"""Group the failures of many monitors into one message for each cause, and deliver it."""
