"""Scans whose states are only summed, and so never stored: selective scans and their gradients."""
