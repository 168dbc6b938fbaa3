"""Severity scores and outcome definitions: rules from conf/, applied to the timelines of a batch of stays."""
