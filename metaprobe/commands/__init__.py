"""The commands that are not published protocols: audit, steer, probe, features and score."""
