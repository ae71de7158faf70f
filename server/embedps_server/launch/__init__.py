"""Processes and Ray: what starts, places, restarts and stops the servers."""
