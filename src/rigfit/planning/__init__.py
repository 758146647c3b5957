"""From an Entry to a Launch, with advice. Does no I/O and reads no clock."""
