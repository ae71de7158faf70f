"""Rows outside a cluster: exports, their cursors and their files."""
