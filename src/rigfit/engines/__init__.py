"""One subpackage per engine: flags, memory, log, install."""
