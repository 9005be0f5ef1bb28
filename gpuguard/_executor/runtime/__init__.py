"""The tape of torch calls: recording it, optimising it and replaying it."""
