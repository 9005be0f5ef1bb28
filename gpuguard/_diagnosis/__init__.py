"""From facts and errors to their cause and its fix."""
