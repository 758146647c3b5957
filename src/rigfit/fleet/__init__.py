"""What other hosts offer, and which one gets a request."""
