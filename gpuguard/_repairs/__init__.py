"""Changes inside this process after which the fast kernel still runs."""
