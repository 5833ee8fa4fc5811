"""Whether a reply is right, and which behaviours it shows."""
