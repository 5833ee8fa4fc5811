"""What a reply does: refusal, hedging and stopping."""
