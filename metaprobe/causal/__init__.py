"""Interventions on a direction, with their controls."""
