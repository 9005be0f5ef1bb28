"""Facts about this computer, as frozen records."""
