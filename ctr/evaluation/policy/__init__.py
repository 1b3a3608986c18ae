"""Off-policy evaluation: the click rate that a log would have had if a model had chosen its actions."""
