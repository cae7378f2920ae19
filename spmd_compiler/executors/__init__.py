"""Runs plans: on real ranks, on simulated ranks, or as a dry run."""
