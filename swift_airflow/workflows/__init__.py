"""Workflows shared by the operators, the command line and SWIFTMonitor."""
