"""Chooses a plan for any operation: ranking by a cost model, verification, timing and the table of winners."""
