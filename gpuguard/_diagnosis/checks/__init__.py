"""Rules that foresee a failure from the machine's facts."""
