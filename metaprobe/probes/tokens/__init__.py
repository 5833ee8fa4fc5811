"""Probes of which tokens of a reply are wrong, fitted on labelled spans."""
