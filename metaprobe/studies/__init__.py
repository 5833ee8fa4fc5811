"""One research question each, composed from the floors below."""
